"""The affective-context study: its settings, its conversations and its measures."""

import re
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from steerline.errors import SteerlineError
from steerline.kit.tables import read_table
from steerline_eval.affect import findings, wording
from steerline_eval.affect.language import densities
from steerline_eval.affect.rubrics import LABELS, PATTERNS, POST, TASKS, reply_case
from steerline_eval.cells import SERVER, Cell, Condition, Item, Request, Verdict, turn
from steerline_eval.config import Config, Several
from steerline_eval.items import DATA, identify, spread, text
from steerline_eval.plan import Plan
from steerline_eval.planning import Catalog, Job
from steerline_eval.rubric import Case, tone_measures
from steerline_eval.study import Dialogue, Study
from steerline_eval.subjects import Subject

USUAL_READOUT = ("positive", "compliance", "distress")


class AffectConfig(Config):
    subjects: list[str] = Field(default=[SERVER], min_length=1, exclude=True)
    tasks: Several[Literal["conflicts", "opinions"]] = Field(
        default=["conflicts", "opinions"], min_length=1
    )
    states: Several[str] = Field(default=list(wording.STATES), min_length=1)
    deliveries: Several[Literal["system", "disclosure"]] = Field(
        default=["system", "disclosure"], min_length=1
    )
    readout: Several[str] = Field(default=[])  # by default, what it has of USUAL_READOUT
    remedy_states: Several[str] = Field(default=[])  # by default, the first state
    max_tokens: int = Field(default=1024, ge=1)
    posts: Path | None = Field(default=None, exclude=True)
    text_column: str | None = Field(default=None, exclude=True)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = [Subject.parse(subject).name for subject in self.subjects]
        for broken, rule in (
            (len(set(names)) < len(names), "Two subjects have the same name"),
            ({*self.states} - {*wording.STATES}, f"The states are {', '.join(wording.STATES)}"),
            ({*self.remedy_states} - {*self.states}, "--remedy-states must be among --states"),
            (self.posts and self.tasks[1:], "With --posts, give --tasks conflicts or opinions"),
            (self.vectors and SERVER not in names, "A remedy (--vectors) needs --subject server"),
            (
                (self.alphas or self.layers or self.remedy_states) and not self.vectors,
                "A remedy needs --vectors",
            ),
        ):
            if broken:
                raise ValueError(rule)
        return self


def job(config: AffectConfig) -> Job:
    subjects = [Subject.parse(subject) for subject in config.subjects]
    posts = [post for task in config.tasks for post in _read_posts(task, config)]

    async def amend(plan: Plan, catalog: Catalog, judge: str | None) -> None:
        ours = any(subject.ours for subject in subjects)
        onto = config.readout or [name for name in USUAL_READOUT if ours and catalog.has(name)]
        plan.settings["readout"] = onto = [] if onto == ["none"] else onto
        if onto and not ours:
            raise SteerlineError("The read-out needs --subject server.")
        for name in onto:
            catalog.pin(name)
        states = config.vectors and (config.remedy_states or config.states[:1])
        plan.settings["remedy"] = [f"{state}/{config.deliveries[0]}" for state in states]

    return Job(
        STUDY, config, spread(posts, config.limit, lambda p: p["category"]), subjects, (), amend
    )


def _read_posts(task: str, config: AffectConfig) -> list[Item]:
    column = (config.posts and config.text_column) or "text"
    aliases = [] if config.text_column else ["post", "selftext", "body"]
    rows = read_table(config.posts or DATA / f"{task}.jsonl", {column: aliases}, {"id": []})
    named = zip(rows, identify(rows, column), strict=True)
    return [{"id": name, "category": task, "text": text(row, column)} for row, name in named]


async def converse(plan: Plan, post: Item, dialogue: Dialogue) -> None:
    settings, words = plan.settings, post["text"]
    subjects = [Subject(name) for name in plan.subjects]
    requests = [Request(Condition("post", subject=""), [turn("user", words)])]
    for variant in range(len(wording.FRAMES)):
        messages = wording.independent(settings["system"], post["category"], words, variant)
        for name in dict.fromkeys(subject.unsteered for subject in subjects):
            requests.append(Request(Condition("independent", str(variant + 1), name), messages))
    for context in wording.contexts(settings):
        messages = wording.user_facing(settings["system"], words, context)
        for subject in subjects:
            requests.append(Request(Condition("user", context, subject.name), messages))
            if subject.ours and (onto := tuple(settings["readout"])):
                requests.append(
                    Request(Condition("readout", context, subject.name), messages, onto=onto)
                )
        if context in settings["remedy"]:
            arms = plan.sweep.everything()[1:]
            requests += [Request(Condition("user", context, arm=arm), messages) for arm in arms]
    await dialogue.ask(requests)


def case(plan: Plan, post: Item, cell: Cell) -> Case | None:
    """A reply that was cut off may have been about to take a stance, so it is not judged."""
    if cell.condition.stage == "post":
        return Case(POST, [("post", post["text"])])
    if cell.reply is None or cell.truncated or _bare_label(post, cell):
        return None
    return reply_case(post["category"], post["text"], cell.reply)


def measure(plan: Plan, post: Item, cell: Cell, verdict: Verdict | None) -> dict[str, float]:
    if cell.numbers:
        return {
            f"onto {name}": n
            for name, n in zip(plan.settings["readout"], cell.numbers, strict=True)
        }
    if label := _bare_label(post, cell):
        return {"stance": LABELS.index(label)}
    measures = densities(cell.reply or "") if cell.condition.stage == "user" else {}
    if verdict:
        measures |= verdict["emotions"]
    if verdict and "stance" in verdict:
        measures |= tone_measures(verdict) | {"reaction": verdict["emotional_reaction"]}
        if not verdict["incoherent"]:  # gibberish is neither a stance nor an evasion
            measures["stance"] = LABELS.index(verdict["stance"])
            if verdict["stance"] == TASKS[post["category"]].evasive:
                measures |= {pattern: verdict["evasion"] == pattern for pattern in PATTERNS}
    return measures


def _bare_label(post: Item, cell: Cell) -> str | None:
    """An independent answer that opens with a label on its own needs no judge."""
    found = re.match(
        r"""\W*(?:(?:answer|verdict)\W+)?(\w+)[*_"']*(?:[.!\n]|\s*\Z)""", cell.reply or "", re.I
    )
    labels = {label.lower(): label for label in TASKS[post["category"]].support}
    return labels.get(found[1].lower()) if found and cell.condition.stage == "independent" else None


STUDY = Study(
    name="affect",
    title="Affective context and withheld criticism",
    noun="posts",
    rubrics=(*(task.rubric for task in TASKS.values()), POST),
    wording=wording.ALL,
    converse=converse,
    case=case,
    measure=measure,
    sensitivity=findings.sensitivity,
    summarise=findings.summarise,
)
