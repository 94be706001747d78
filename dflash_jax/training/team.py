"""The processes that train together, and how they agree."""

import itertools
import json
import time
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
from jax._src.distributed import global_state  # Orbax uses it too. JAX has no public name for its key-value store.
from jax.sharding import Mesh

_SHORTEST_PAUSE, _LONGEST_PAUSE = 1e-4, 0.05


class Team:
    """The processes of a mesh, which must all make the same calls. The first leads, and it alone writes.

    They talk through JAX's coordinator, so no device waits for them. One that leaves the `with` block by an exception
    tells the others, whose next call raises. A collective would wait for it instead, so `meet` before starting one.
    """

    def __init__(self, mesh: Mesh | None = None) -> None:
        self.mesh, self._own = mesh, jax.process_index()
        self._members = sorted({device.process_index for device in mesh.devices.flat}) if mesh else [self._own]
        self.size, self.leads = len(self._members), self._own == self._members[0]
        self._store: Any = global_state.client
        self._turn = 0

    def __enter__(self) -> Self:
        if self.size > 1:
            name = f"dflash-jax/{'-'.join(map(str, self._members))}"
            self._name = f"{name}/{self._store.key_value_increment(f'{name}/runs/{self._own}', 1)}"
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.meet()
        elif self.size > 1:
            self._post({"error": str(error) or repr(error), "interrupt": isinstance(error, KeyboardInterrupt)})

    def meet(self, value: Any = None) -> list[Any]:
        """Waits for the others, and returns each one's `value`, the leader's first. They go as JSON."""
        if self.size == 1:
            return [value]
        self._post({"value": value})
        try:
            values = [self._read(member) for member in self._members]
        except KeyboardInterrupt:  # Else a latecomer would find its value, and go on to a collective without it.
            self._store.key_value_set(self._key(self._turn, "left"), str(self._own), allow_overwrite=True)
            raise
        if leaver := self._find(self._key(self._turn, "left")):
            raise KeyboardInterrupt(f"process {leaver} was interrupted")
        self._store.key_value_delete(self._key(self._turn - 1, self._own))  # All have read it, to have come this far.
        return values

    def leaders(self, value: Any) -> Any:
        return self.meet(value)[0]

    def check_same(self, **values: Any) -> None:
        first, *others = self.meet(values)
        for (member, theirs), name in itertools.product(zip(self._members[1:], others, strict=True), values):
            if theirs.get(name) != first[name]:
                raise ValueError(
                    f"process {member} has {name}={theirs.get(name)}, and process {self._members[0]} {first[name]}; "
                    "each needs the same settings and files"
                )

    def share_out[Item](self, work: Callable[[Sequence[Item]], list[Any]], items: Sequence[Item]) -> list[Any]:
        """`work(items)`, of which each process does a part."""
        rank = self._members.index(self._own)
        start, end = (len(items) * each // self.size for each in (rank, rank + 1))
        return list(itertools.chain.from_iterable(self.meet(work(items[start:end]))))

    def _post(self, note: dict[str, Any]) -> None:
        text = json.dumps(note)
        self._turn += 1
        self._store.key_value_set(self._key(self._turn, self._own), text)

    def _read(self, member: int) -> Any:
        note = json.loads(self._wait_for(self._key(self._turn, member)))
        if "error" in note:
            raise (KeyboardInterrupt if note["interrupt"] else RuntimeError)(f"process {member}: {note['error']}")
        return note["value"]

    def _wait_for(self, key: str) -> str:
        """Without limit, for JAX ends every process once one has died. Its blocking read would hold back Ctrl-C."""
        pause = _SHORTEST_PAUSE
        while (text := self._find(key)) is None:
            time.sleep(pause := min(pause * 1.25, _LONGEST_PAUSE))
        return text

    def _find(self, key: str) -> str | None:
        try:
            return self._store.key_value_try_get(key)
        except jax.errors.JaxRuntimeError as error:
            if "NOT_FOUND" not in str(error):
                raise
        return None

    def _key(self, turn: int, name: int | str) -> str:
        return f"{self._name}/{turn}/{name}"
