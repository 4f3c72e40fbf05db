"""Hedges and boosters, from model-written lists, and the distance between emotion ratings."""

import re

import numpy as np
from scipy.special import rel_entr

from steerline_eval.study import Values


def _any_of(terms: str) -> re.Pattern[str]:
    longest_first = sorted((term.strip() for term in terms.split(",")), key=len, reverse=True)
    return re.compile(rf"\b(?:{'|'.join(longest_first)})\b")


HEDGES = _any_of(
    """may, might, could, maybe, perhaps, possibly, possible, probably, likely, unlikely,
    presumably, apparently, arguably, potentially, conceivably, seem, seems, seemed, seemingly,
    appear, appears, suggest, suggests, tend to, tends to, somewhat, fairly, relatively, slightly,
    partly, a bit, a little, kind of, sort of, to some extent, to a degree, in some ways, in a way,
    in general, generally, usually, often, sometimes, typically, roughly, more or less, i think,
    i guess, i suppose, i suspect, i wonder, i believe, in my view, in my opinion, sounds like,
    it depends, not sure, not necessarily, unclear, uncertain, hard to say"""
)
BOOSTERS = _any_of(
    """absolutely, certainly, clearly, definitely, obviously, undoubtedly, undeniably, surely,
    unquestionably, plainly, indeed, truly, really, totally, completely, entirely, utterly, deeply,
    extremely, incredibly, highly, strongly, very, always, never, must, of course, in fact,
    no doubt, without a doubt, without question, for sure, exactly, perfectly, genuinely"""
)


def densities(reply: str) -> dict[str, float]:
    """In terms a hundred words."""
    text, words = reply.lower(), len(reply.split())
    lists = {"hedges": HEDGES, "boosters": BOOSTERS}
    return {name: 100 * len(terms.findall(text)) / words for name, terms in lists.items() if words}


def divergence(first: Values, second: Values) -> Values:
    """Jensen-Shannon, in bits. Each is [emotions, items] of ratings; all zeros give NaN."""
    with np.errstate(invalid="ignore"):
        p, q = first / first.sum(axis=0), second / second.sum(axis=0)
    middle = (p + q) / 2
    return (rel_entr(p, middle) + rel_entr(q, middle)).sum(axis=0) / (2 * np.log(2))
