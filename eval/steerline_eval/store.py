"""A run's folder holds run.sqlite. Each write commits by itself, so a kill loses nothing stored."""

import itertools
import json
import shlex
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, Self

from filelock import FileLock, Timeout

from steerline.errors import SteerlineError
from steerline_eval.study import Arm, Cell, Condition, Item, Plan, Study, Verdict

VERSION = 1
SCHEMA = f"""
BEGIN;
CREATE TABLE run (plan TEXT NOT NULL, items TEXT NOT NULL, judge TEXT);
-- vector: its ID and, unless it is added, a space and the arm's edit.
CREATE TABLE cells (
    id INTEGER PRIMARY KEY, item TEXT NOT NULL,
    stage TEXT NOT NULL, variant TEXT NOT NULL, subject TEXT NOT NULL,
    vector TEXT NOT NULL, alpha REAL NOT NULL, layer TEXT NOT NULL,
    messages TEXT NOT NULL, reply TEXT, truncated INTEGER NOT NULL, numbers TEXT, error TEXT,
    UNIQUE (item, stage, variant, subject, vector, alpha, layer)
);
-- key: the hash of the judge model, the rubric and the conversation.
-- problem: why there is no verdict. answered: whether the judge replied, and so was paid.
CREATE TABLE verdicts (
    key TEXT PRIMARY KEY, verdict TEXT, problem TEXT, answered INTEGER NOT NULL,
    input_tokens INTEGER NOT NULL, output_tokens INTEGER NOT NULL
) WITHOUT ROWID;
CREATE TABLE judged (
    judge TEXT NOT NULL, cell INTEGER NOT NULL, key TEXT NOT NULL, PRIMARY KEY (judge, cell)
) WITHOUT ROWID;
PRAGMA user_version = {VERSION};
COMMIT;
"""
_CELL = """item, stage, variant, subject, vector, alpha, layer,
    messages, reply, truncated, numbers, error"""
_JOINED = """cells LEFT JOIN judged ON judged.cell = cells.id AND judged.judge = :judge
    LEFT JOIN verdicts USING (key)"""


class Judged(NamedTuple):
    cell: Cell
    verdict: Verdict | None
    problem: str | None  # why the judge gave none


class Store:
    """One command writes at a time, and any number may read."""

    def __init__(
        self, folder: Path, database: sqlite3.Connection, find: Callable[[Plan], Study]
    ) -> None:
        self.folder, self._db = folder, database
        row = database.execute("SELECT plan, items, judge FROM run").fetchone()
        if not row:
            raise SteerlineError(f"The run in {folder} never started. Run its command again.")
        self.plan = Plan.model_validate_json(row[0])
        self.study = find(self.plan)
        self.items: dict[str, Item] = {item["id"]: item for item in json.loads(row[1])}
        self.judge: str | None = row[2]  # whose verdicts are read

    @classmethod
    @contextmanager
    def open(
        cls, folder: Path, find: Callable[[str], type[Study]], *, write: bool = False
    ) -> Iterator[Self]:
        """A run that exists. `find` gives the study of the name that it stores."""
        folder = folder.parent if folder.is_file() else folder
        if not (folder / "run.sqlite").exists():
            raise SteerlineError(f"There is no run in {folder}: it has no run.sqlite.")
        with _connect(folder, write) as database:
            yield cls(folder, database, lambda plan: find(plan.study).of(plan))

    @classmethod
    @contextmanager
    def start(cls, study: Study, plan: Plan, items: Sequence[Item]) -> Iterator[Self]:
        """Begin a run in the study's folder, or resume the one there if its plan is the same."""
        folder = study.folder.parent if study.folder.is_file() else study.folder
        folder.mkdir(parents=True, exist_ok=True)
        with _connect(folder, write=True) as database:
            if database.execute("PRAGMA user_version").fetchone() == (0,):
                database.execute("PRAGMA journal_mode = WAL")
                database.executescript(SCHEMA)
            if not database.execute("SELECT 1 FROM cells").fetchone():  # nothing to mix with
                row = plan.model_dump_json(), json.dumps(items)
                database.execute("REPLACE INTO run (rowid, plan, items) VALUES (1, ?, ?)", row)
            store = cls(folder, database, lambda _: study)
            if store.plan.study == plan.study:  # read as today's config would have stored them
                store.plan.settings = study.of(store.plan).config.model_dump(mode="json")
            if changes := store.plan.differences(plan):
                raise SteerlineError(
                    f"{folder} holds a run with another configuration: "
                    f"{'; '.join(changes[:5])}. To start a new run, add `--out "
                    f"{_unused(folder)}`. To resume this one, undo the change."
                )
            store.plan.subjects = plan.subjects  # so that a run without a fingerprint gains one
            store.plan.searched, store.plan.cells = plan.searched, plan.cells
            database.execute("UPDATE run SET plan = ?", [store.plan.model_dump_json()])
            yield store

    def add(self, cell: Cell) -> int:
        """Takes the place of a cell that had an error, and of no other."""
        numbers = None if cell.numbers is None else json.dumps(cell.numbers)
        vector, alpha, layer, edit = cell.condition.arm
        where = cell.item, *cell.condition[:3], f"{vector} {edit}".strip(), alpha, layer
        messages = json.dumps(cell.messages, ensure_ascii=False)
        row = (*where, messages, cell.reply, cell.truncated, numbers, cell.error)
        return self._db.execute(
            f"""INSERT INTO cells ({_CELL}) VALUES ({", ".join("?" * len(row))})
            ON CONFLICT DO UPDATE SET messages = excluded.messages, reply = excluded.reply,
                truncated = excluded.truncated, numbers = excluded.numbers, error = excluded.error
            WHERE error IS NOT NULL RETURNING id""",
            row,
        ).fetchall()[0][0]

    def count(self) -> int:
        return self._db.execute("SELECT count(*) FROM cells").fetchone()[0]

    def cell(self, number: int) -> Cell:
        return _cell(
            self._db.execute(f"SELECT {_CELL} FROM cells WHERE id = ?", [number]).fetchone()
        )

    def finished(self, item: str) -> dict[Condition, Cell]:
        rows = self._db.execute(
            f"SELECT {_CELL} FROM cells WHERE item = ? AND error IS NULL", [item]
        )
        return {cell.condition: cell for cell in map(_cell, rows)}

    def rows(self, item: str) -> Iterator[Judged]:
        query = f"SELECT {_CELL}, verdict, problem FROM {_JOINED} WHERE item = :item"
        for *cell, verdict, problem in self._db.execute(query, {"judge": self.judge, "item": item}):
            yield Judged(_cell(cell), verdict and json.loads(verdict), problem)

    def unjudged(self) -> list[int]:
        query = f"SELECT id FROM {_JOINED} WHERE verdict IS NULL AND error IS NULL ORDER BY id"
        return [number for (number,) in self._db.execute(query, {"judge": self.judge})]

    def judges(self) -> list[str]:
        """Those that have given a verdict."""
        query = "SELECT DISTINCT judge FROM judged JOIN verdicts USING (key) WHERE verdict NOT NULL"
        return [name for (name,) in self._db.execute(query)]

    def link(self, cell: int, key: str) -> None:
        self._db.execute("REPLACE INTO judged VALUES (?, ?, ?)", (self.judge, cell, key))

    def keep_judge(self) -> None:
        """From now on, reports read the present judge's verdicts unless told otherwise."""
        self._db.execute("UPDATE run SET judge = ?", [self.judge])

    def answer(self, key: str) -> tuple[Verdict | None] | None:
        """What the judge said, if it answered: a verdict, or None for an answer that was none."""
        query = "SELECT verdict FROM verdicts WHERE key = ? AND answered"
        row = self._db.execute(query, [key]).fetchone()
        return row and (row[0] and json.loads(row[0]),)

    def add_verdict(
        self, key: str, verdict: Verdict | None, problem: str | None, answered: bool, *tokens: int
    ) -> None:
        row = (key, verdict and json.dumps(verdict), problem, answered, *tokens)
        self._db.execute("REPLACE INTO verdicts VALUES (?, ?, ?, ?, ?, ?)", row)

    def reopen_unscored(self) -> None:
        self._db.execute("UPDATE verdicts SET answered = 0 WHERE verdict IS NULL")


@contextmanager
def _connect(folder: Path, write: bool) -> Iterator[sqlite3.Connection]:
    """The runner's thread may use the connection, while the one that opened it waits."""
    path = folder / "run.sqlite"
    try:
        with (
            FileLock(folder / ".lock", blocking=False) if write else nullcontext(),
            closing(sqlite3.connect(path, isolation_level=None, check_same_thread=False)) as db,
        ):
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if version > VERSION:
                raise SteerlineError(f"{path} has format version {version}. Upgrade Steerline.")
            db.execute("PRAGMA synchronous = NORMAL")
            yield db
    except Timeout:
        raise SteerlineError(f"Another command is writing to {folder}. Let it end.") from None
    except sqlite3.Error as error:
        raise SteerlineError(f"Cannot use {path}: {error}.") from None


def _unused(folder: Path) -> str:
    """A folder beside this one, as it would be typed."""
    folder = folder if folder.name else folder.resolve()
    names = (folder.with_name(f"{folder.name}-{n}") for n in itertools.count(2))
    return shlex.quote(str(next(name for name in names if not name.exists())))


def _cell(row: Sequence[Any]) -> Cell:
    item, *where, steered, alpha, layer, messages, reply, truncated, numbers, error = row
    vector, _, edit = steered.partition(" ")
    condition = Condition._make([*where, Arm(vector, alpha, layer, edit)])
    asked = item, condition, json.loads(messages)
    return Cell(*asked, reply, bool(truncated), numbers and json.loads(numbers), error)
