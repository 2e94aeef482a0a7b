# Slack: a failure is a 200 with {"ok": false, "error": "..."}, so `outcome` says what each one means.
version: 1

routes:
  - name: openai
    kind: llm
    upstream: https://api.openai.com

  - name: slack
    kind: http
    upstream: https://slack.com/api
    timeout: 10s
    outcome:
      # Part of the work may have been done. A write is not sent again until someone settles it.
      unknown: body.error in ["internal_error", "fatal_error"]
      # Any other failure did nothing, so the same call may be made again.
      refused: body.ok == false
      retryable: body.error in ["ratelimited", "service_unavailable"]

tools:
  read_channel:
    route: slack
    http: GET /conversations.history
    effect: read
    plugins:
      cache: {ttl: 30s}

  post_message:
    route: slack
    http: POST /chat.postMessage
    effect: write
    link:
      message: body.text              # the model says `message`; Slack takes `text`
    parameters:
      type: object
      required: [channel, message]
      properties:
        channel: {type: string}
        message: {type: string, minLength: 1}
