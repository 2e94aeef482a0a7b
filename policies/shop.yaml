# A first policy: one model provider and one API of your own. Point the agent at
#   OPENAI_BASE_URL=http://127.0.0.1:17400/openai/v1  and  http://127.0.0.1:17400/shop
# Validation, deduplication, retries, the breaker, the audit and metrics are on without being named.
version: 1

routes:
  - name: openai
    kind: llm
    upstream: https://api.openai.com

  - name: shop
    kind: http
    upstream: https://shop.internal/api
    sla: 500ms                        # a call times out after five times this
    plugins:
      ratelimit: {quota: 600/min}     # the shop's own quota, of which 70% is used

tools:                                # by the names that the model uses
  get_order:
    route: shop
    http: GET /orders/{order_id}
    effect: read
    parameters:
      type: object
      required: [order_id]
      properties:
        order_id: &order_id {type: string, pattern: "^[0-9]{18}$"}
    plugins:
      cache: {ttl: 5m}                # any write to the shop clears it

  refund:
    route: shop
    http: POST /refunds
    effect: write                     # sent once, however often it is retried
    parameters:
      type: object
      required: [order_id, amount]
      properties:
        order_id: *order_id
        amount: {type: number, exclusiveMinimum: 0}
    plugins:
      audit:
        fields: [order_id, amount]    # other values are only hashed
        before_after: {tool: get_order, fields: [status]}

  send_email:                         # runs inside the agent, so a repeat is stopped where the model asks for it
    effect: write
