"""Addresses at which there is no Ray head. tests/cluster/test_xpu_nodes.py tries them on a real cluster."""

import socket
import threading

import pytest
from harness import settings_of

from framework.errors import InputError
from workers.ray.connect import joined_ray, require_answer


@pytest.fixture
def port():
    """Yield a socket on the loopback that is bound, and does not listen yet."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound


def address_of(port):
    return "{}:{}".format(*port.getsockname())


def test_a_port_at_which_nothing_listens(port):
    with pytest.raises(InputError, match=r"no answer within 0\.1 s"):
        require_answer(address_of(port), 0.1)


def test_a_web_server_such_as_the_dashboard(port):
    def answer():
        with port.accept()[0] as connection:
            connection.recv(100)
            connection.sendall(b"HTTP/1.0 400 Bad Request\r\n\r\n")

    port.listen()
    threading.Thread(target=answer, daemon=True).start()
    with pytest.raises(InputError, match="not Ray's head"):
        require_answer(address_of(port), 30)


def test_the_job_servers_address(port):
    with (
        pytest.raises(InputError, match="ray job submit"),
        joined_ray(f"http://{address_of(port)}", settings_of().cluster),
    ):
        pass
