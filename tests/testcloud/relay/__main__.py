import json
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec, module_from_spec
from pathlib import Path

from gpufleet.gc_tuning import collect_rarely
from tests.testcloud.relay import Dialect
from tests.testcloud.relay.process import ProviderProcess


def main():
    engine_pid = os.getppid()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the engine decides when plugins end
    dialect = Dialect(**json.loads(sys.argv[1]))
    process = ProviderProcess(dialect.program, Path(sys.argv[2]))

    collect_rarely()
    # The relay needs only the SDK's gRPC stubs, so the packages above them are left unrun.
    for package in ("pulumi", "pulumi.runtime"):
        sys.modules[package] = module_from_spec(find_spec(package))
    # Imported only now, so that the two slow starts overlap.
    import grpc
    from pulumi.runtime.proto import provider_pb2_grpc

    from tests.testcloud.relay.servicer import Relay
    from tests.testcloud.relay.terraform import Terraform

    server = grpc.server(ThreadPoolExecutor(256))
    relay = Relay(dialect, Terraform(process))
    provider_pb2_grpc.add_ResourceProviderServicer_to_server(relay, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    while os.getppid() == engine_pid:
        time.sleep(0.2)
    os._exit(1)  # a normal exit would wait for requests in flight


main()
