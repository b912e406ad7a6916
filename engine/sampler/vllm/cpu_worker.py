"""vLLM's worker for the CPU, which vLLM imports by name."""

from vllm.v1.worker.cpu_worker import CPUWorker


class GlooWorker(CPUWorker):
    """Makes a replica's ranks talk through gloo instead of through files in /dev/shm.

    vLLM names those files after the address at which the ranks meet. Under an external launcher that is the same in
    every run, so two runs would collide, and one that was killed would block all later ones. The ranks have met
    already, so the address is not used, and ranks whose addresses differ do without the files.
    """

    def init_device(self) -> None:
        self.distributed_init_method = f"env://:{self.rank}"
        super().init_device()
