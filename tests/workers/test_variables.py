"""Which of the driver's variables go to the workers. tests/cluster/jobs.py checks that they arrive."""

from engine.registry import find_device
from workers.variables import drivers_interfaces, process_environment

TUNING = ["NCCL_DEBUG", "NCCL_IB_PKEY", "GLOO_DEVICE_TRANSPORT", "CCL_LOG_LEVEL", "FI_PROVIDER", "PYTORCH_ALLOC_CONF"]
TUNING += ["VLLM_LOGGING_LEVEL", "VLLM_MAX_TOKENS_PER_EXPERT_FP4_MOE", "HCCL_BUFFSIZE", "TORCH_NCCL_BLOCKING_WAIT"]
INTERFACES = ["NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "NCCL_IB_HCA", "FI_TCP_IFACE"]
STAYING = ["HF_TOKEN", "VLLM_API_KEY", "VLLM_S3_ACCESS_KEY_ID", "VLLM_HOST_IP", "CCL_LOCAL_RANK", "HOME"]


def test_tuning_is_forwarded_and_secrets_and_a_nodes_identity_are_not(monkeypatch):
    for name in [*TUNING, *INTERFACES, *STAYING]:
        monkeypatch.setenv(name, "the driver's")
    for found, expected in [(process_environment([find_device("xpu")]), TUNING), (drivers_interfaces(), INTERFACES)]:
        assert {name for name, value in found.items() if value == "the driver's"} == set(expected)
