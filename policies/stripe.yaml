# Stripe: form bodies, and a client library that makes a fresh Idempotency-Key for every call.
# Its keys cover the library's own retries, but not a tool that is run again or a model that asks again.
# The sidecar finds those by the model call behind each request, so the model's traffic must pass through it too.
version: 1

routes:
  - name: openai
    kind: llm
    upstream: https://api.openai.com

  - name: stripe
    kind: http
    upstream: https://api.stripe.com
    timeout: 30s
    honours_idempotency_key: true     # a write that got no answer is resent under its first key
    outcome:
      retryable: headers["stripe-should-retry"] == "true"
    plugins:
      ratelimit: {quota: 25/s}        # set this to your account's limit

tools:
  get_payment:
    route: stripe
    http: GET /v1/payment_intents/{payment_id}
    effect: read

  create_refund:
    route: stripe
    http: POST /v1/refunds
    effect: write
    link:                             # the model's name for an argument: where the tool puts it
      payment_id: body.payment_intent
      ticket: body.metadata.ticket    # metadata[ticket] in the form
      explanation: null               # shown to the user, never sent
    parameters:
      type: object
      required: [payment_id, amount]
      properties:
        payment_id: {type: string, pattern: "^pi_"}
        amount: {type: integer, minimum: 1}     # in cents
