"""Exits with 0 if the daemon on this port is healthy. It asks directly, whatever proxy is set."""

import http.client
import sys

connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]), timeout=5)
connection.request("GET", "/healthz")
sys.exit(connection.getresponse().status != 200)
