-- A wrk script: asks for one route across the lab's zones, and prints exact totals.
-- Arguments: the number of zones.

local prepared, turn = {}, 0

function init(args)
    local zones = tonumber(args[1])
    local has_items = wrk.path == "/api" or wrk.path == "/static"
    for i = 1, 4096 do
        local path = has_items and ("%s/v1/item%d?key=secret%d"):format(wrk.path, i, i) or wrk.path
        local headers = { Host = ("zone%d.example"):format(i * 7919 % zones), ["User-Agent"] = "lab/1.0 (load)" }
        prepared[i] = wrk.format("GET", path, headers)
    end
end

function request()
    turn = turn % #prepared + 1
    return prepared[turn]
end

function done(summary)
    local errors = summary.errors
    local failed = errors.connect + errors.read + errors.write + errors.status
    print(("totals %d %d"):format(summary.requests, failed))
end
