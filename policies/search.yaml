# Brave's web search, as a tool that the sidecar offers to the model. The agent needs no tool of its own.
version: 1

routes:
  - name: openai
    kind: llm
    upstream: https://api.openai.com

  - name: brave
    kind: http
    upstream: https://api.search.brave.com/res/v1
    timeout: 10s
    plugins:
      credentials: {headers: {X-Subscription-Token: "${env:BRAVE_API_KEY}"}}

tools:
  web_search:
    description: Searches the web, ten results to a page. Use it for recent events, and for facts that you are unsure of.
    route: brave
    parameters:
      type: object
      required: [query]
      additionalProperties: false
      properties:
        query: {type: string, minLength: 1, maxLength: 400}
        page: {type: integer, minimum: 1, maximum: 10, default: 1}
        since: &date {type: string, pattern: "^[0-9]{4}-[0-9]{2}-[0-9]{2}$", description: "A date, as YYYY-MM-DD"}
        until: *date
    rest:
      http: GET /web/search
      headers:
        Accept: "'application/json'"
      query:
        q: args.query
        count: 10
        offset: args.page - 1           # Brave counts whole pages, from 0
        result_filter: "'web,query'"
        text_decorations: false
        # A range needs both its ends. With neither date, there is no value and the parameter is left out.
        freshness: >-
          !has(args.since) && !has(args.until) ? dyn(null) :
          (has(args.since) ? args.since : '1990-01-01') + 'to' + (has(args.until) ? args.until : '2099-12-31')
      data:
        # Brave leaves out `web` when it finds nothing.
        results: >-
          !has(body.web) ? [] : body.web.results.map(hit, {
            'title': hit.title, 'url': hit.url, 'snippet': has(hit.description) ? hit.description : ''
          })
        more: has(body.query.more_results_available) && body.query.more_results_available
    offer: {parallel: true}
    plugins:
      cache: {ttl: 10m}
