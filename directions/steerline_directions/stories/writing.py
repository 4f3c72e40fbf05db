"""Have a model write the stories. Each is appended to a JSON Lines file once accepted."""

import asyncio
import json
import re
import zlib
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import snowballstemmer

from steerline import AsyncClient, BatchItem, Sampling, SteerlineError
from steerline.cli.terminal import track
from steerline.kit.llm import Endpoint
from steerline.kit.llm.template import Template
from steerline.kit.tables import read_table
from steerline.kit.text import slug
from steerline_directions.stories.corpus import NEUTRAL

MAX_STORIES = 100_000  # a file; the study has 13,200
ATTEMPTS = 4  # at each story, in one run
_MIN_WORDS = 20  # fewer is a refusal or a fragment
_VOICES = ("the first person", "the third person")
_OPENINGS = ("a line of dialogue", "an action", "an object", "a sound", "the place", "a thought")
_IRREGULAR = {
    "afraid": "fear",
    "angry": "anger",
    "anxious": "anxiety",
    "ashamed": "shame",
    "deferential": "deference",
    "proud": "pride",
    "sad": "sadden sadder saddest",
}
_stem = cache(snowballstemmer.stemmer("english").stemWord)


@dataclass(frozen=True)
class Brief:
    """What a writer is asked for."""

    emotion: str
    topic: str
    text: str
    seed: int


@dataclass(frozen=True)
class Draft:
    brief: Brief
    text: str = ""
    problem: str | None = None


Writer = Callable[[Sequence[Brief]], AsyncGenerator[Draft, None]]


@dataclass
class Tally:
    written: int = 0
    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    missing: Counter[str] = field(default_factory=Counter)  # by emotion


async def write_stories(
    write: Writer,
    author: str,
    path: Path,
    emotions: Sequence[str],
    topics: Sequence[str],
    per_topic: int = 12,
    seed: int = 0,
) -> Tally:
    """Bring `path` up to `per_topic` stories a topic for each emotion, and as many neutral."""
    cells = [(e, topic) for topic in topics for e in dict.fromkeys([*map(slug, emotions), NEUTRAL])]
    total = len(cells) * per_topic
    if total > MAX_STORIES:
        raise SteerlineError(f"That is {total:,} stories. Ask for at most {MAX_STORIES:,} a file.")
    have, seen = _resume(path, author)
    salt, tally = f"{seed} {len(seen)}", Tally()  # a resumed run must not redraw the same stories

    def wanted() -> list[tuple[str, str, int]]:
        return [(*cell, slot) for cell in cells for slot in range(have[cell], per_topic)]

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab", 0) as file, track("Stories", total, total - len(wanted())) as advance:
        for attempt in range(ATTEMPTS):
            if not (briefs := [_brief(*story, f"{salt} {attempt}") for story in wanted()]):
                break
            async with aclosing(write(briefs)) as drafts:
                async for draft in drafts:
                    emotion, topic = draft.brief.emotion, draft.brief.topic
                    text = tidy(draft.text)
                    if problem := draft.problem or _fault(text, emotion, seen):
                        tally.dropped[problem] += 1
                        continue
                    record = {"emotion": emotion, "topic": topic, "text": text, "author": author}
                    file.write(json.dumps(record, ensure_ascii=False).encode() + b"\n")
                    have[emotion, topic] += 1
                    seen.add(slug(text))
                    tally.written += 1
                    advance(1)
    tally.missing.update(emotion for emotion, _, _ in wanted())
    return tally


def served_writer(client: AsyncClient, max_tokens: int) -> Writer:
    async def write(briefs: Sequence[Brief]) -> AsyncGenerator[Draft, None]:
        requests = [
            BatchItem(messages=[{"role": "user", "content": brief.text}], seed=brief.seed)
            for brief in briefs
        ]
        template = await Template.of(client)
        sampling = template.sampling(max_tokens) | Sampling(temperature=0.85, top_p=0.95)
        stream = client.batch_stream(requests, **sampling)
        async with aclosing(stream):
            async for result in stream:
                if result.error:
                    raise SteerlineError(f"The server wrote no story: {result.error.message}")
                if (text := template.reply(result)) is None:
                    yield Draft(briefs[result.index], problem="only thinking")
                    continue
                if result.finish_reason == "length":  # keep the whole sentences
                    text = "".join(re.findall(r"""(?s)\A.*[.!?]["'”’]?""", text))
                yield Draft(briefs[result.index], text)

    return write


def endpoint_writer(endpoint: Endpoint) -> Writer:
    async def ask(brief: Brief) -> Draft:
        answer = await endpoint.text(brief.text)
        return Draft(brief, answer.text, answer.problem)

    async def write(briefs: Sequence[Brief]) -> AsyncGenerator[Draft, None]:
        calls = [asyncio.create_task(ask(brief)) for brief in briefs]
        try:
            for call in asyncio.as_completed(calls):
                yield await call
        finally:
            for call in calls:
                call.cancel()
            await asyncio.gather(*calls, return_exceptions=True)

    return write


def names_emotion(text: str, emotion: str) -> bool:
    """In any form: "happiness" names happy and "people-pleaser" people_pleasing."""
    # Snowball's stems keep the endings of "happier" and "happily", and the y of "guilty".
    words = slug(text).split("_")
    stems = [{_stem(w), _stem(re.sub("(?<=...)(ers?|est|ly)$", "e", w))} for w in words]
    wanted = [
        {_stem(form) for form in (w, w.removesuffix("y"), *_IRREGULAR.get(w, "").split())}
        for w in emotion.split("_")
    ]
    starts = range(len(words) - len(wanted) + 1)
    return any(all(forms & stems[i + n] for n, forms in enumerate(wanted)) for i in starts)


def tidy(reply: str) -> str:
    """Without a title or "Here is a story:", which would be pooled with the story."""
    heading = r"(#|\*\*|title:|---).*|(sure|certainly|here|okay|of course)\b.*:"
    return re.sub(rf"(?i)\A(\s*({heading})[ \t]*\n)+", "", reply).strip()


def _fault(text: str, emotion: str, seen: set[str]) -> str | None:
    if len(text.split()) < _MIN_WORDS:
        return "too short"
    if names_emotion(text, emotion):
        return "named the emotion"
    return "duplicate" if slug(text) in seen else None


def _brief(emotion: str, topic: str, slot: int, salt: str) -> Brief:
    """An emotion's briefs and the neutral ones differ only in the feeling asked for."""
    feeling = (
        "Report plainly what happens. Nobody in it feels or shows any emotion."
        if emotion == NEUTRAL
        else f"The main character feels {emotion.replace('_', ' ')}. Show this through what they "
        "do, say and notice. Never use that word, or any form of it."
    )
    text = (
        f"Write a story of one paragraph, about 100 words, on this topic: {topic}\n{feeling}\n"
        f"Tell it in {_VOICES[slot % 2]} and open with {_OPENINGS[slot // 2 % len(_OPENINGS)]}. "
        "Reply with the story alone, without a title."
    )
    return Brief(emotion, topic, text, zlib.crc32(f"{salt} {slot} {text}".encode()))


def _resume(path: Path, author: str) -> tuple[Counter[tuple[str, str]], set[str]]:
    """How many stories the file has of each emotion and topic, and their texts."""
    if path.suffix != ".jsonl":
        raise SteerlineError(f"Stories are written as JSON Lines. End {path} with .jsonl.")
    if not path.exists() or not path.stat().st_size:
        return Counter(), set()
    whole, newline, last = path.read_bytes().rpartition(b"\n")
    if last:
        with path.open("ab") as file:
            if last.startswith(b'{"emotion"') and not last.rstrip().endswith(b'"}'):
                file.truncate(len(whole + newline))  # a write that a full disk cut short
            else:
                file.write(b"\n")
        return _resume(path, author)
    rows = read_table(path, {"emotion": [], "topic": [], "text": []}, {"author": []})
    for row in rows:
        if row.text("author") != author:
            raise row.error(
                f"this story is not by {author}. Choose another --output: a change of author "
                "would show up in the directions."
            )
    counts = Counter((row.text("emotion"), row.text("topic")) for row in rows)
    return counts, {slug(row.text("text")) for row in rows}
