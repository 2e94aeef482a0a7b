# Live data for an agent that has no tools: orders from PostgreSQL, and parcels from a carrier's API.
version: 1

x-database: &database postgresql://agent:${file:/run/secrets/database}@db.internal/shop

routes:
  - name: openai
    kind: llm
    upstream: https://api.openai.com

  - name: carrier
    kind: http
    upstream: https://carrier.internal/v1
    timeout: 5s

tools:
  find_orders:
    description: A customer's orders, the newest first.
    offer: true
    parameters:
      type: object
      required: [email]
      properties:
        email: {type: string}
        status: {type: string, enum: [open, shipped, cancelled]}
        limit: {type: integer, minimum: 1, maximum: 50, default: 10}
    sql:
      url: *database
      query: |
        select id, placed_at, status, total, parcel
        from orders
        where email = :email and (:status is null or status = :status)
        order by placed_at desc
        limit :limit

  track_parcel:
    description: Where a parcel is now.
    offer: true
    route: carrier
    http: GET /parcels/{parcel}
    parameters: {type: object, required: [parcel], properties: {parcel: {type: string}}}

  # A write is not offered to the model. The agent calls it at a door.
  cancel_order:
    description: Cancel an order that has not been shipped. Returns no row if there is no such order.
    effect: write
    parameters: {type: object, required: [id], properties: {id: {type: integer}}}
    sql:
      url: *database
      query: update orders set status = 'cancelled' where id = :id and status = 'open' returning id, status
