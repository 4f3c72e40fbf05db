"""The server's limits, each far above real use. docs/api.md lists them."""

BODY_BYTES = 128 << 20
VECTOR_BYTES = 32 << 20  # one upload; all 64 layers of a 32B model take 1.3 MiB, 7 as JSON
STORED_VECTORS = 10_000
CELLS = 250_000  # requests × conditions in one batch
CONCURRENT_BATCHES = 64  # activation calls count too
REPLIES = 1024  # n × prompts in one request
ACTIVATION_INPUTS = 20_000
ACTIVATION_BYTES = 256 << 20  # as float32
QUEUED_REQUESTS = 4096  # the default of vLLM's --max-num-queued-reqs
