-- wrk -t1 -s writes.lua URL -- KIND NONCE
-- No two requests are the same write, within a run or, by NONCE, between runs.
local kind, nonce, number = nil, nil, 0
local SESSIONS = 1000

function init(args)
  kind, nonce = args[1], args[2]
end

function request()
  number = number + 1
  local name, headers = nonce .. "-" .. number, {["Content-Type"] = "application/json"}
  if kind == "keyed" then
    headers["Idempotency-Key"] = name
  else
    headers["Reach-Session"] = nonce .. "-" .. number % SESSIONS
  end
  local body = '{"title":"Printer ' .. name .. ' is jammed","priority":2,"tags":["office","hardware"]}'
  return wrk.format("POST", nil, headers, body)
end

function done(summary, latency)
  local errors = summary.errors
  local bad = errors.connect + errors.read + errors.write + errors.status + errors.timeout
  local line = '{"per_second":%f,"p50":%f,"p99":%f,"bad":%d}'
  local rate = summary.requests / summary.duration * 1e6
  print(line:format(rate, latency:percentile(50) / 1000, latency:percentile(99) / 1000, bad))
end
