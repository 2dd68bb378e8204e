"""Times PyTorch, and FBGEMM if it is installed, on the cases of //benchmarks:cuda and //benchmarks:cuda_models.

usage: cuda --shapes | python3 cuda_peers
"""

# mypy: disable-error-code="import-not-found"

import importlib.util
import sys


def main() -> None:
    if importlib.util.find_spec("torch") is None:
        print("SKIPPED: this Python has no PyTorch")
        return
    import peer_models
    import peer_tables
    import torch
    from peer_batches import parse_workload

    workloads = [parse_workload(line) for line in sys.stdin if line.strip()]
    if not workloads:
        sys.exit("cuda_peers: expected the output of `cuda --shapes` on standard input, got nothing")
    if not torch.cuda.is_available():
        print(f"SKIPPED: PyTorch {torch.__version__} finds no GPU")
        return
    torch.manual_seed(1)
    print(f"PyTorch {torch.__version__}\n{'case':44} {'time (us)':>11} peer")
    for workload in workloads:
        peer_tables.time_embedding_bag(workload)
    peer_models.time_dense_ops()

    if importlib.util.find_spec("fbgemm_gpu") is None:
        print("SKIPPED: FBGEMM's cases and DLRM, since this Python has no FBGEMM. PyTorch's own were timed")
        return
    print(f"FBGEMM {importlib.import_module('fbgemm_gpu').__version__}")
    for workload in workloads:
        peer_tables.time_fbgemm_lookups(workload)
        if workload.is_updated:
            peer_tables.time_fbgemm_updates(workload)
    for batch_size in sorted({workload.batch_size for workload in workloads}):
        peer_tables.time_fbgemm_regroup(batch_size)
    peer_models.time_dlrm(next(workload.tables for workload in workloads if workload.name == "mlperf"))


if __name__ == "__main__":
    main()
