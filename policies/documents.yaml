# Feishu's documents, as two tools that the sidecar offers to the model. For Lark, use open.larksuite.com.
version: 1

routes:
  - name: openai
    kind: llm
    upstream: https://api.openai.com

  - name: feishu
    kind: http
    upstream: https://open.feishu.cn/open-apis
    timeout: 10s
    outcome:
      refused: body.code != 0           # a failure can come inside a 200
    plugins:
      # Whoever uses the agent sees what this token can see. It expires; the file is read again when it changes.
      credentials: {headers: {Authorization: "Bearer ${file:/run/secrets/feishu}"}}

tools:
  find_documents:
    description: Finds the company's documents by their words. Give `cursor` from one result to get the next page.
    route: feishu
    effect: read                        # although it is a POST
    parameters:
      type: object
      required: [query]
      additionalProperties: false
      properties:
        query: {type: string, minLength: 1, maxLength: 30}
        created_since: &date
          type: string
          pattern: "^[0-9]{4}-[0-9]{2}-[0-9]{2}$"
          description: A date, as YYYY-MM-DD. That whole day counts.
        created_until: *date
        cursor: {type: string}
    rest:
      http: POST /search/v2/doc_wiki/search
      body:
        query: args.query
        page_size: 10
        page_token: args.cursor
        doc_filter:
          doc_types: ["'DOCX'"]
          create_time:                  # in seconds since 1970, with days as they are in China
            start: int(timestamp(args.created_since + 'T00:00:00+08:00'))
            end: int(timestamp(args.created_until + 'T23:59:59+08:00'))
      data:
        documents: >-
          !has(body.data.res_units) ? [] : body.data.res_units.map(unit, {
            'id': unit.result_meta.token,
            'title': unit.title_highlighted.replace('<h>', '').replace('</h>', ''),
            'url': unit.result_meta.url,
            'updated': timestamp(int(unit.result_meta.update_time))
          })
        cursor: "body.data.has_more ? body.data.page_token : null"
    offer: true

  read_document:
    description: The text of one document, by the `id` that find_documents gives.
    route: feishu
    parameters:
      type: object
      required: [id]
      additionalProperties: false
      properties:
        id: {type: string, pattern: "^[A-Za-z0-9]+$"}
    rest:
      http: GET /docx/v1/documents/{id}/raw_content
      data: {text: body.data.content}
    offer: {parallel: true}
    plugins:
      trim: {max_chars: 8000}           # the model can ask for the rest
