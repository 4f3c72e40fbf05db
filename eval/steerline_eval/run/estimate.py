"""The size of a run, found by walking through the study with nobody answering."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from steerline import Message, SteerlineError
from steerline_eval.study import Case, Cell, Condition, Item, Plan, Question, Study, Verdict

CHARACTERS = 4  # a token, roughly, in English
# Dollars a million tokens in and out, and the tokens of a verdict. Haiku 5.5 thinks first.
PRICES = {"claude-haiku-4-5": (1.0, 5.0, 60), "claude-haiku-5-5": (0.1, 0.5, 400)}


@dataclass
class Size:
    cells: int = 0
    widest: int = 1  # the most cells that an item asks for at once
    replies: int = 0
    prompt_tokens: int = 0
    cases: int = 0
    case_tokens: int = 0

    def count(self, case: Case | None) -> None:
        if case:
            self.cases += 1
            self.case_tokens += _tokens(case.messages())

    def describe(self, max_tokens: int, judge: str) -> list[str]:
        lines = [
            f"{self.cells:,} cells, of which {self.replies:,} are generated replies.",
            f"About {self.prompt_tokens:,} prompt tokens and at most "
            f"{self.replies * max_tokens:,} generated tokens.",
            f"At most {self.cases:,} requests to the judge, of about {self.case_tokens:,} tokens.",
        ]
        if judge not in PRICES:
            return [*lines, f"The price of {judge} is not known here."]
        price_in, price_out, verdict = PRICES[judge]
        cost = (self.case_tokens * price_in + self.cases * verdict * price_out) / 1e6
        return [
            *lines,
            f"With {judge} that costs about ${cost:,.2f}, at ${price_in:g} and ${price_out:g} a "
            f"million tokens in and out, and {verdict} tokens a verdict.",
        ]


@dataclass
class _Rehearsal:
    study: Study
    plan: Plan
    item: Item
    judged: bool
    size: Size = field(default_factory=Size)

    async def ask(self, questions: Sequence[Question]) -> Mapping[Condition, Cell]:
        longest = "x" * CHARACTERS * self.study.config.max_tokens
        cells = {}
        self.size.cells += len(questions)
        self.size.widest = max(self.size.widest, len(questions))
        for question in questions:
            condition, asked = question.condition, bool(question.condition.subject)
            reply = longest if asked and not (question.choices or question.onto) else None
            cells[condition] = Cell(self.item["id"], condition, question.messages, reply)
            self.size.replies += reply is not None
            self.size.prompt_tokens += (
                asked * _tokens(question.messages) * (len(question.choices) or 1)
            )
            if self.judged:
                self.size.count(self.study.case(self.item, cells[condition]))
        if len(cells) < len(questions):
            raise SteerlineError("The study asks two questions of an item under one condition.")
        return cells

    async def consult(self, case: Case) -> Verdict | None:
        self.size.count(case)
        return dict.fromkeys(case.rubric.form.model_fields, "x" * CHARACTERS * 40)


async def rehearse(study: Study, plan: Plan, items: Sequence[Item], *, judged: bool) -> Size:
    """Every reply is taken to be as long as it may be, and unlike any other."""
    size = Size()
    for item in items:
        await study.converse(item, _Rehearsal(study, plan, item, judged, size))
    return size


def _tokens(messages: Sequence[Message]) -> int:
    return sum(len(message["content"]) // CHARACTERS + 5 for message in messages)
