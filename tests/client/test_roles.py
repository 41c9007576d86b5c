import socket

from batchyard.client.embedded import roles
from batchyard.settings import Settings


def test_replies_do_not_wait_for_the_clients_acknowledgement(tmp_path):
    with (
        roles.listen(Settings(data_dir=tmp_path, port=0)) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as accepted,
    ):
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
