"""A backend's bytes, through an upstream connection, in reply to a GET and to a HEAD."""

from sidecar.http.upstream import ServerQueue, UpstreamConnection, UpstreamError, UpstreamLimits
from tests.fuzz.inputs import pieces_of
from tests.fuzz.wire import Message, Transport, assert_safe_to_pass_on, h11_response

_OK = b"HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\n"
_SIZED = _OK + b"Content-Length: 5\r\n\r\nhello"
SEEDS = [
    _SIZED,
    _SIZED + _SIZED,
    _OK + b"Transfer-Encoding: chunked\r\n\r\n3;a=b\r\nhel\r\n2\r\nlo\r\n0\r\nX-Trailer: 1\r\n\r\n",
    b"HTTP/1.0 500 Oops\r\nConnection: close\r\n\r\nuntil it closes",
    b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + _SIZED,
    b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\nabc",
    b"HTTP/1.1 204 No Content\r\nContent-Length: 2\r\n\r\n",
    b"HTTP/1.1 307 \r\nLocation: http://backend//elsewhere\r\nContent-Length: 0\r\n\r\n",
]
_LIMITS = UpstreamLimits(connect_timeout_s=600, response_timeout_s=600, stall_timeout_s=600)


class Receiver:
    head = message = None

    def on_head(self, head):
        assert self.head is None, "a second head"
        self.head, self.message = head, Message(head.status, head.headers)

    def on_body(self, data):
        assert self.head, "a body with no head"
        self.message.body += data

    def on_lull(self):
        pass


def received(method, pieces):
    receiver, transport = Receiver(), Transport()
    connection = UpstreamConnection(b"http://backend", ServerQueue(), lambda _: None)
    connection.connection_made(transport)
    done = connection.begin(method, receiver, _LIMITS)
    for piece in pieces:
        if not transport.closed:
            connection.data_received(piece)
    reusable = connection.reusable
    connection.connection_lost(None)
    try:
        done.result()
    except UpstreamError:
        assert not reusable
    else:
        receiver.message.whole = True
    return receiver.head, receiver.message, reusable


async def check(data):
    for method in (b"GET", b"HEAD"):
        head, ours, reusable = received(method, [data])
        assert ours == received(method, pieces_of(data))[1]
        if not (ours and ours.whole):
            continue
        assert 200 <= head.status <= 999 and not set(head.reason) & set(b"\r\n")
        assert_safe_to_pass_on(head, None if method == b"HEAD" or head.status in (204, 304) else ours.body)
        theirs, rest = h11_response(method, data)
        if theirs:
            assert (ours.start, ours.body) == (theirs.start, theirs.body)
            assert not (reusable and rest.strip(b"\r\n")), "the rest would reach the next client"
