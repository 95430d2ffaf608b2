"""Puts chdb, a current ClickHouse engine, behind the part of the HTTP interface that trace4j uses.

Arguments: a folder for its data, and the port on loopback. Its cluster `fleet` is itself.
"""

import struct
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pyarrow
from chdb import session

FOLDER, PORT = Path(sys.argv[1]), int(sys.argv[2])
CHECKSUM_BYTES = 16
BLOCK_HEADER = struct.Struct("<BII")

# A replica with the engine's own port is read and written in place.
CONFIG = f"""<clickhouse><tcp_port>{PORT}</tcp_port><remote_servers><fleet><shard><replica>
<host>127.0.0.1</host><port>{PORT}</port>
</replica></shard></fleet></remote_servers></clickhouse>"""


def decompress(blocks: bytes) -> bytearray:
    plain = bytearray()
    while blocks:
        _, size, plain_size = BLOCK_HEADER.unpack_from(blocks, CHECKSUM_BYTES)
        block, blocks = blocks[CHECKSUM_BYTES:][:size], blocks[CHECKSUM_BYTES + size :]
        plain += pyarrow.decompress(
            block[BLOCK_HEADER.size :], plain_size, codec="zstd"
        )
    return plain


def run(parameters: dict[str, str], body: bytes) -> bytes:
    parameters.pop("wait_end_of_query", None)
    if not parameters.pop("decompress", None):
        return bytes(ENGINE.query(body.decode(), "TabSeparated").bytes())
    rows = FOLDER / "rows"
    rows.write_bytes(decompress(body))
    statement = parameters.pop("query")
    for name, value in parameters.items():
        ENGINE.query(f"SET {name} = {value}")
    ENGINE.query(statement.replace(" FORMAT ", f" FROM INFILE '{rows}' FORMAT "))
    return b""


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        try:
            status, answer = 200, run(dict(parse_qsl(urlsplit(self.path).query)), body)
        except RuntimeError as error:
            status, answer = 500, str(error).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)


(FOLDER / "config.xml").write_text(CONFIG)
ENGINE = session.Session(f"{FOLDER}/data?config-file={FOLDER}/config.xml")
HTTPServer(("127.0.0.1", PORT), Handler).serve_forever()
