-- wrk -t1 -s load.lua URL -- SECONDS [BODY_FILE]
-- Sends for SECONDS, then lets the requests in flight finish, so that all the CPU spent belongs to a counted request.
local ffi = require("ffi")
ffi.cdef("typedef struct { long s, ns; } timespec; int clock_gettime(int, timespec *);")
local CLOCK_MONOTONIC, AN_HOUR_MS = 1, 3600000
local clock = ffi.new("timespec")

local function now()
  ffi.C.clock_gettime(CLOCK_MONOTONIC, clock)
  return tonumber(clock.s) + tonumber(clock.ns) / 1e9
end

local seconds, raw, started
local issued, ok, bad = 0, 0, 0

function init(args)
  seconds = tonumber(args[1])
  if args[2] then
    wrk.method, wrk.body = "POST", assert(io.open(args[2], "rb")):read("*a")
  end
  raw = wrk.format()
end

function request()
  return raw
end

function delay()
  started = started or now()
  if now() - started >= seconds and issued > ok + bad then return AN_HOUR_MS end
  issued = issued + 1
  return 0
end

function response(status)
  if status == 200 then ok = ok + 1 else bad = bad + 1 end
  if now() - started >= seconds and ok + bad == issued then
    print(string.format('{"ok":%d,"bad":%d,"seconds":%f}', ok, bad, now() - started))
    io.stdout:flush()
    os.exit(0)
  end
end
