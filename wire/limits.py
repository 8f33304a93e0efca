"""The limits that hold for a whole process. `GET /v1/limits` publishes them all."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Limits:
    """Those that decoding and shape checks apply. `tapewire serve` sets them from its flags."""

    rank: int = 32
    nesting: int = 200


def _limit(value: float, help: str) -> Any:
    return field(default=value, metadata={"help": help})


@dataclass(frozen=True)
class FixedLimits:
    """Those that have no flag."""

    max_graph_ops: int = _limit(500_000, "ops in one traced graph, with those of the functions that it calls")
    max_call_depth: int = _limit(32, "functions that call each other in a chain")
    max_op_outputs: int = _limit(65_536, "outputs of one op")
    max_einsum_inputs: int = _limit(64, "inputs of Einsum")
    max_einsum_length: int = _limit(4096, "characters in Einsum's equation")
    max_einsum_product_bytes: int = _limit(256 << 20, "a product within Einsum, or 4 times its largest tensor if more")
    max_checked_derivatives: int = _limit(250_000, "derivatives that one check compares")
    max_sparse_entries: int = _limit(100_000_000, "entries of a sparsity pattern, and links on the way to it")
    max_ode_steps: int = _limit(1_000_000, "steps of one ode, beyond one for each of its times")
    max_integral_panels: int = _limit(100_000, "panels that one integral tries")
    max_newton_steps: int = _limit(2000, "points that root or minimize tries")
    max_solves: int = _limit(32, "fits and samplers that one process runs at once; they share its threads")
    max_list_entries: int = _limit(1_000_000, "entries of one list in a formula")
    max_formula_steps: int = _limit(100_000, "pieces that a formula's calls evaluate, beyond one for each character")
    max_block_depth: int = _limit(48, "loops, branches and transforms within each other in a formula")
    max_loop_turns: int = _limit(10_000_000_000, "turns of one loop in a formula or an ONNX model")
    max_shape_work_s: float = _limit(1.0, "estimated work on one value that decides a shape, such as a size or a mask")
    max_onnx_graph_bytes: int = _limit(32 << 20, "an ONNX file, less the raw data of its tensors")
    max_onnx_fields: int = _limit(1_000_000, "protobuf fields in an ONNX file, where a list of numbers is one")
    max_onnx_listed_numbers: int = _limit(8 << 20, "numbers in an ONNX file, less the raw data of its tensors")
    max_onnx_steps: int = _limit(200_000, "nodes that one trace of an ONNX model runs, with its functions expanded")
    max_onnx_unrolled_turns: int = _limit(1000, "turns of an ONNX Loop whose shapes depend on its turns")
    max_onnx_table_entries: int = _limit(8 << 20, "numbers in a table for ONNX's Resize, Unique or trees")
    max_id_length: int = _limit(128, "characters in an id")
    max_csv_line_length: int = _limit(8 << 20, "characters in one line of a CSV file")
    max_checkpoint_header_bytes: int = _limit(100_000_000, "the names and functions in one checkpoint")
    max_pipelined_requests: int = _limit(256, "requests sent ahead on one connection")
    max_waiting_frames: int = _limit(65_536, "frames of one stream that are waiting or unacknowledged")
    max_streams: int = _limit(4096, "streams that one context remembers")
    max_lanes: int = _limit(4096, "lanes that one scope remembers")
    max_idempotency_keys: int = _limit(200_000, "Idempotency-Keys that are remembered for one key")
    max_idempotency_key_length: int = _limit(255, "characters in an Idempotency-Key")
    uncounted_overhead_bytes: int = _limit(32 << 20, "graphs, plans and kept answers before they count as memory")
    queue_wait_s: float = _limit(20.0, "how long a request waits for room in a full queue")
    memory_wait_s: float = _limit(30.0, "how long a queued op waits for memory that other contexts or replies hold")

    def named(self, limit: str) -> str:
        """For a refusal to end with."""
        return f"the limit {limit}, which is {getattr(self, limit)}"


LIMITS = Limits()
FIXED = FixedLimits()
