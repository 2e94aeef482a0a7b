# Tools written as `reach lint` wants them. These descriptions replace the agent's own.
version: 1

routes:
  - name: openai
    kind: llm
    upstream: https://api.openai.com

  - name: shop
    kind: http
    upstream: https://shop.internal/api
    sla: 500ms
    timeout: 2s                       # between three and five times the sla
    outcome:
      refused: body.ok == false       # a business error, which the breaker does not count
      retryable: body.error == "overloaded"
    plugins:
      ratelimit: {quota: 600/min}

tools:
  get_order:
    description: >-
      Reads one order. Use it when the user gives an order's id. Do not use it to look for an order; that is
      find_orders. Returns id, total and status (paid, shipped or refunded).
    route: shop
    http: GET /orders/{order_id}
    parameters:
      type: object
      required: [order_id]
      additionalProperties: false
      properties:
        order_id: &order_id {type: string, pattern: "^[0-9]{18}$", description: "18 digits, e.g. 202401150000000042"}

  find_orders:
    description: >-
      Lists a customer's latest orders. Use it when the user does not know the id. Not for an order's details, which
      get_order has. Returns a list of id and date, newest first.
    route: shop
    http: GET /orders
    parameters:
      type: object
      required: [email]
      additionalProperties: false
      properties:
        email: {type: string, maxLength: 254, description: "The customer's address, e.g. buyer@example.com"}
        limit: {type: integer, minimum: 1, maximum: 50}

  refund:
    description: >-
      Pays money back for an order. Use it once the user has asked for a refund and agreed to the amount. Do not use
      it for exchanges. Returns refund_id and status (pending or done).
    route: shop
    http: POST /refunds
    risk: [money]                     # so a person confirms each one
    parameters:
      type: object
      required: [order_id, amount]
      additionalProperties: false
      properties:
        order_id: *order_id
        amount: {type: number, exclusiveMinimum: 0, maximum: 10000, description: "In dollars, e.g. 19.99"}
