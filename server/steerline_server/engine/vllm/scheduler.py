"""vLLM's scheduler with steering-aware cache keys, entered through `scheduler_cls`.

It also lets interactive requests ahead of batches, admits siblings together, and returns
readouts to the API process.
"""

import time
from itertools import accumulate, islice
from typing import Any

from vllm.logger import init_logger
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus

from steerline_server.engine import cache_keys
from steerline_server.engine.order import KEY
from steerline_server.engine.sharing import worth_waiting_for
from steerline_server.engine.swap import swapped
from steerline_server.engine.vllm.channel import read_order

_READY = (RequestStatus.WAITING, RequestStatus.PREEMPTED)
_ANSWERED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)
BATCH_SHARE = 1 / 8  # of the seats and the KV cache, however heavy interactive traffic is
ARRIVAL_GAP = 0.005  # seconds; a batch's cells reach the engine closer together than this


class SteeringScheduler(Scheduler):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Naming a scheduler class bypasses vLLM's own choice of the asynchronous one.
        config = args[0] if args else kwargs["vllm_config"]
        asynchronous = config.scheduler_config.async_scheduling
        return super().__new__(AsyncSteeringScheduler if asynchronous else cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._bulk: dict[str, None] = {}  # the cells that give way, oldest first
        self._readouts: dict[str, bytes] = {}  # by request; empty until there is one
        self._sharing: set[str] = set()
        self._rows_saved = 0
        self._last_cell_arrived = 0.0
        init_logger("vllm.steerline").info("Scheduling with %s.", type(self).__name__)

    def add_request(self, request: Any) -> None:
        if order := read_order(request.sampling_params):
            if order.bulk:
                self._readouts[request.request_id] = b""
            if order.bulk and not order.urgent:
                self._bulk[request.request_id] = None
                self._last_cell_arrived = time.monotonic()
            if order.share:
                self._sharing.add(request.request_id)
            marks = cache_keys.marks(order, request.num_prompt_tokens, request.request_id)
            if marks and (hasher := request._block_hasher):
                request._block_hasher = cache_keys.marked(hasher, marks, self.hash_block_size)
                request.block_hashes.clear()
                request.update_block_hashes()
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        urgent = 0 < len(self._bulk) < len(self.requests) and self._put_interactive_first()
        hold = not urgent and (self._batch_is_arriving() or self._siblings_should_wait())
        seats = len(self.running) if hold else self.max_num_active_reqs
        with swapped(self, "max_num_active_reqs", seats):
            return super().schedule(*args, **kwargs)

    def update_from_output(self, scheduled: Any, output: Any) -> Any:
        if output.pooler_output:
            [results], output.pooler_output = output.pooler_output, None
            self._rows_saved += results.rows_saved
            self._readouts.update(
                (i, r) for i, r in results.readouts.items() if i in self._readouts
            )
        return super().update_from_output(scheduled, output)

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """vLLM puts the first value on the request's last output, as `kv_transfer_params`."""
        kv_params, ec_params = super()._free_request(request, *args, **kwargs)
        self._sharing.discard(request.request_id)
        self._bulk.pop(request.request_id, None)
        readout = self._readouts.pop(request.request_id, None)
        if readout is not None and request.status in _ANSWERED:
            kv_params, self._rows_saved = {KEY: [readout, self._rows_saved]}, 0
        return kv_params, ec_params

    def _put_interactive_first(self) -> bool:
        """Interactive requests head both queues, and take seats and KV from the newest cells.

        The oldest cells rank with them, so a batch always advances. Returns whether any waits.
        """
        oldest = self._oldest_cells()

        def gives_way(request: Any) -> bool:
            return request.request_id in self._bulk and request.request_id not in oldest

        self.running.sort(key=gives_way)  # vLLM preempts from the end
        urgent = [r for r in self.waiting if not gives_way(r) and r.status in _READY]
        if not urgent:
            return False
        while self.running and gives_way(self.running[-1]) and not self._room_for(urgent):
            cell = self.running.pop()
            self._preempt_request(cell, time.monotonic(), drop_stale_output=True)
            getattr(self, "prev_step_scheduled_req_ids", set()).discard(cell.request_id)
        self.waiting.remove_requests(urgent)
        for request in reversed(urgent):
            self.waiting.prepend_request(request)
        return True

    def _oldest_cells(self) -> set[str]:
        """As many as the batches' share holds, and at least one."""
        cells = list(islice(self._bulk, int(BATCH_SHARE * self.max_num_active_reqs) or 1))
        share = BATCH_SHARE * self.kv_cache_config.num_blocks
        blocks = accumulate(self._blocks_of(self.requests[cell]) for cell in cells)
        return set(cells[: sum(total <= share for total in blocks) or 1])

    def _batch_is_arriving(self) -> bool:
        """An idle engine would start on the first cell alone, which then shares nothing."""
        return (
            not self.running
            and time.monotonic() - self._last_cell_arrived < ARRIVAL_GAP
            and len(self.waiting) < self.max_num_active_reqs
            and sum(r.num_tokens for r in self.waiting) < self.max_num_scheduled_tokens
        )

    def _siblings_should_wait(self) -> bool:
        """In a full engine seats come free singly, and a sibling let in alone shares nothing."""
        if not self._sharing or not self.waiting:
            return False
        head = self.waiting.peek_request()
        if head.request_id not in self._sharing or head.status != RequestStatus.WAITING:
            return False
        prompt = head.prompt_token_ids
        company = worth_waiting_for(len(prompt), head.max_tokens, len(self.running))
        siblings = [r for r in islice(self.waiting, company) if r.prompt_token_ids == prompt]
        return len(siblings) > 1 and not self._room_for(siblings)

    def _room_for(self, requests: list[Any]) -> bool:
        blocks = sum(map(self._blocks_of, requests))
        return (
            len(self.running) + len(requests) <= self.max_num_active_reqs
            and blocks <= self.kv_cache_manager.block_pool.get_num_free_blocks()
        )

    def _blocks_of(self, request: Any) -> int:
        groups = len(self.kv_cache_config.kv_cache_groups)
        return (request.num_tokens // self.block_size + 1) * groups


class AsyncSteeringScheduler(SteeringScheduler, AsyncScheduler):
    pass
