apiVersion: v2
name: agent-reach
description: Puts the Agent-Reach sidecar beside every pod that is labelled agent-reach.io/inject=true.
type: application
version: 0.1.0
appVersion: 0.1.0
# Before 1.29, native sidecars are behind a feature gate.
kubeVersion: ">=1.29.0-0"
keywords: [agents, sidecar, llm, mcp]
