import socket
import struct

import pytest

from tests.support import wire


@pytest.mark.parametrize("who", ["server", "agent"])
def test_a_reset_on_one_side_of_a_tunnel_is_a_reset_on_the_other(reach, who):
    with socket.create_server(("127.0.0.1", 0)) as listening, wire.connect(reach({"version": 1}).url) as agent:
        agent.sendall(b"CONNECT 127.0.0.1:%d HTTP/1.1\r\n\r\n" % listening.getsockname()[1])
        assert agent.recv(1024).startswith(b"HTTP/1.1 200")
        with listening.accept()[0] as server:
            server.settimeout(wire.PATIENCE)
            breaking, other = (server, agent) if who == "server" else (agent, server)
            breaking.sendall(b"half")
            assert other.recv(4) == b"half"
            breaking.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            breaking.close()
            with pytest.raises(ConnectionResetError):
                other.recv(1)
