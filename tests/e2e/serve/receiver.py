"""An OTLP/HTTP receiver on the official protos. It prints its port, then each request as JSON.

Usage: receiver.py ANSWERS [CERTIFICATE KEY]. ANSWERS are statuses, "partial" or "html", for the
first requests; later ones get 200. With a certificate it uses TLS, and wants one from the client.
"""

import gzip
import json
import ssl
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs

answers = sys.argv[1].split()


def plain(value):
    kind = value.WhichOneof("value")
    if kind == "kvlist_value":
        return members(value.kvlist_value.values)
    if kind == "array_value":
        return [plain(item) for item in value.array_value.values]
    return kind and getattr(value, kind)


def members(pairs):
    return {pair.key: plain(pair.value) for pair in pairs}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        records = [
            {
                "name": record.event_name,
                "time": record.time_unix_nano,
                "severity": record.severity_number,
                "resource": members(resource.resource.attributes),
                "body": plain(record.body),
            }
            for resource in logs.ExportLogsServiceRequest.FromString(body).resource_logs
            for scope in resource.scope_logs
            for record in scope.log_records
        ]
        answer = answers.pop(0) if answers else "200"
        request = {"path": self.path, "token": self.headers["Token"], "at": time.monotonic()}
        request |= {"type": answer, "records": records, "bytes": len(body)}
        print(json.dumps(request), flush=True)
        if answer == "html":
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\nPlease log in")
            return

        response = logs.ExportLogsServiceResponse()
        if answer == "partial":
            response.partial_success.rejected_log_records = 2
            response.partial_success.error_message = "too old"
        self.send_response(200 if answer == "partial" else int(answer))
        if answer == "429":
            self.send_header("Retry-After", "2")
        self.send_header("Content-Type", "application/x-protobuf")
        self.send_header("Content-Length", str(response.ByteSize()))
        self.end_headers()
        self.wfile.write(response.SerializeToString())


server = HTTPServer(("127.0.0.1", 0), Handler)
if sys.argv[2:]:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*sys.argv[2:])
    tls.load_verify_locations(sys.argv[2])
    tls.verify_mode = ssl.CERT_REQUIRED
    server.socket = tls.wrap_socket(server.socket, server_side=True)
print(json.dumps({"port": server.server_port}), flush=True)
server.serve_forever()
