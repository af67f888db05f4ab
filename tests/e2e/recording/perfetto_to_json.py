"""Prints each packet of a Perfetto trace as a line of JSON, using Perfetto's own definitions."""

import json
import sys
from pathlib import Path

from google.protobuf.json_format import MessageToDict
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace

trace = Trace.FromString(Path(sys.argv[1]).read_bytes())
size = trace.ByteSize()
trace.DiscardUnknownFields()
assert trace.ByteSize() == size, "the trace has fields that Perfetto does not define"
for packet in trace.packet:
    print(json.dumps(MessageToDict(packet, preserving_proto_field_name=True)))
