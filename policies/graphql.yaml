# GraphQL: every operation is POST /graphql, and errors come inside a 200.
# `match` tells the tools apart by the operation names that the agent's own code sends.
version: 1

routes:
  - name: openai
    kind: llm
    upstream: https://api.openai.com

  - name: tracker
    kind: http
    upstream: https://tracker.internal
    sla: 1s
    undeclared: deny                  # an operation that matches no tool may be a mutation
    outcome:
      # With no `data` at all, the request was rejected before it ran.
      refused: has(body.errors) && !has(body.data)
      # A resolver that fails may already have written.
      unknown: has(body.errors) && has(body.data) && body.data == null

tools:
  get_issue:
    route: tracker
    http: POST /graphql
    match: body.operationName == "GetIssue"
    effect: read                      # though it is a POST, it can be retried and cached
    link:
      issue_id: body.variables.id
    plugins:
      cache: {ttl: 1m}

  create_issue:
    route: tracker
    http: POST /graphql
    match: body.operationName == "CreateIssue"
    effect: write
    link:
      title: body.variables.input.title
      team: body.variables.input.teamId
    parameters:
      type: object
      required: [title, team]
      properties:
        title: {type: string, minLength: 1, maxLength: 255}
        team: {type: string}
