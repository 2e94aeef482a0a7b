# A team of agents, as a supervisor and as a pipeline. Point the supervisor at
#   OPENAI_BASE_URL=http://127.0.0.1:17400/openai/v1
# and its model can call research and summarise. Or run both in a row:
#   curl http://127.0.0.1:17400/_reach/tools/report -d '{"topic": "Tidal power"}'
version: 1

plugins:
  budget: {stop_at: 25, max_tokens: 200000}   # for a conversation and all that it hands over

routes:
  - name: openai
    kind: llm
    upstream: https://api.openai.com
    plugins:
      credentials: {headers: {Authorization: "Bearer ${env:OPENAI_API_KEY}"}}
    undeclared: pass                          # the supervisor's own requests, such as embeddings

  - name: researcher                          # another agent's sidecar, whose policy has a tool called research
    upstream: http://researcher.internal:17400
    timeout: 5m

tools:
  research:
    description: Has a researcher look into a question. Say all that it needs, since it sees nothing else.
    route: researcher
    handoff: {tool: research}
    effect: read                              # it only looks things up, so the sidecar may run it for the model
    offer: {parallel: true}

  summarise:
    description: Has a writer shorten findings. Give the findings as result, and the reader as input_summary.
    route: openai
    handoff:
      model: gpt-5-mini
      instructions: Summarise the result in five sentences at most. Add no facts, and keep the open questions.
    effect: read
    offer: true

  report:
    description: Researches a topic, and summarises what was found.
    parameters: {type: object, required: [topic], properties: {topic: {type: string}}, additionalProperties: false}
    steps:
      findings: {tool: research, args: {input_summary: args.topic}}
      summary: {tool: summarise, args: steps.findings}
