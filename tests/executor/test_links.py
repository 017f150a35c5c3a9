import pickle
import queue
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tokenmill.executor.links import LOOPBACK, Address, Link, Lost, accept, connect, listen_on
from tokenmill.messages.step import IntermediateTensors

KEY = b"k" * 32


@pytest.fixture
def listening():
    with listen_on(LOOPBACK) as listener, ThreadPoolExecutor(1) as pool:
        listener.settimeout(60)
        yield Address.of(listener), pool.submit(accept, listener, KEY)


def test_both_ends_may_send_more_than_any_socket_buffer_holds(listening):
    address, accepted = listening
    ends = [connect(address, KEY), accepted.result()]
    inboxes = [queue.SimpleQueue(), queue.SimpleQueue()]
    rows = np.arange(2**22, dtype=np.float32)
    for end, inbox in zip(ends, inboxes, strict=True):
        end.listen(inbox.put)
    for end in ends:
        end.send(IntermediateTensors({"rows": rows}))
        end.send(IntermediateTensors({}))
    for inbox in inboxes:
        assert np.array_equal(inbox.get(timeout=60).tensors["rows"], rows)
        assert vars(inbox.get(timeout=60)) == {"tensors": {}, "kv_connector_output": None}

    ends[0].close()
    assert all(isinstance(inbox.get(timeout=60), Lost) for inbox in inboxes)
    ends[1].send("to nobody")
    ends[1].close()


def test_a_peer_without_the_key_is_neither_read_nor_in_the_way(listening, monkeypatch):
    address, accepted = listening
    unpickled = []
    monkeypatch.setattr(pickle, "loads", unpickled.append)
    with pytest.raises(ConnectionError, match="key"):
        connect(address, b"another key")
    message = pickle.dumps("hello")
    for opening in (b"", b"GET / HTTP/1.1\r\n\r\n", struct.pack("!i", len(message)) + message):
        with socket.create_connection(address) as stranger:
            stranger.sendall(opening)
    monkeypatch.undo()
    ours, theirs = connect(address, KEY), accepted.result()
    ours.send("a plan")
    assert (theirs.receive(), unpickled) == ("a plan", [])
    ours.close()
    theirs.close()


def test_messages_of_any_size_come_whole_however_they_are_read():
    ours, theirs = map(Link, socket.socketpair())
    messages = [*range(1000), bytes(2**20), "", bytes(2**18 - 9), None]
    sender = threading.Thread(target=lambda: [*map(ours.send, messages), ours.close()])
    sender.start()
    assert [theirs.receive() for _ in messages] == messages
    assert isinstance(theirs.receive(), Lost)
    sender.join()
    theirs.close()
