# Long jobs against an export service that answers a submit with {"job_id": "..."}, and a status request with
# {"job_id": "...", "state": "queued" | "running" | "done" | "failed", "percent": 40, "url": "..."}.
# It can also post that status to http://SIDECAR:17401/hooks/jobs/export_report when the job ends.
version: 1

routes:
  - name: openai                      # the model's traffic passes here, so it can be told when a job ends
    kind: llm
    upstream: https://api.openai.com

  - name: reports
    kind: http
    upstream: https://reports.internal
    timeout: 10s                      # for one submit or one poll, not for the job
    plugins:
      credentials: {headers: {Authorization: "Bearer ${env:REPORTS_TOKEN}"}}

tools:
  # With no description these two have no door, so a model sees only export_report.
  start_export: {route: reports, http: POST /exports}
  export_status: {route: reports, http: "GET /exports/{id}"}

  export_report:
    description: Exports one month's orders, and returns a link to the file. It can take several minutes.
    parameters:
      type: object
      required: [month]
      properties:
        month: {type: string, pattern: "^[0-9]{4}-[0-9]{2}$"}
      additionalProperties: false
    job:
      submit: {tool: start_export, args: {month: args.month, format: "'csv'"}}
      id: data.job_id
      poll: {tool: export_status, args: {id: job}}
      callback: {secret: "${env:REPORTS_CALLBACK_SECRET}"}     # ends it at once; polls cover for one that is lost
      done: data.state == 'done'
      failed: data.state == 'failed'
      progress: "string(data.percent) + '%'"
      result: {url: data.url}
      wait: 45s                       # under the caller's own timeout; it then gets a job id
      notify: {url: "${env:JOBS_WEBHOOK_URL}", secret: "${env:JOBS_WEBHOOK_SECRET}"}
