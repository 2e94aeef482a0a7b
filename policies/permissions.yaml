# A support agent that may do only what its user may, asks before large refunds, and holds no keys.
# Set OPENAI_API_KEY and SHOP_TOKEN for the sidecar. Every setting is in docs/permissions.md.
version: 1

identity:                            # headers that the agent's own code sends
  actor: {header: X-User}
  roles: {header: X-Roles}

plugins:
  scopes:                            # anyone may read; a write needs a grant
    roles: {support: [refund, send_email]}

routes:
  - name: openai
    kind: llm
    upstream: https://api.openai.com
    plugins:
      credentials: {headers: {Authorization: "Bearer ${env:OPENAI_API_KEY}"}}
      budget: {calls: 15, stop_at: 25}   # asked to conclude at 15 calls, and stopped at 25
  - name: shop
    upstream: https://shop.internal/api
    plugins:
      credentials: {headers: {Authorization: "Bearer ${env:SHOP_TOKEN}"}}

tools:
  get_order:
    route: shop
    http: GET /orders/{order_id}
  refund:
    route: shop
    http: POST /refunds
    plugins:                         # released by "confirm" in the chat, or by `reach approvals approve ID`
      confirm: {when: "args.amount > 100", approvers: [operator, chat]}
  send_email:                        # runs inside the agent; every call waits for an operator
    risk: [external]
