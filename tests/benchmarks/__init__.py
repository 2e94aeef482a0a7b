"""CPU per request, memory and start-up time of the sidecar, beside plugin-less mitmproxy in the same run."""
