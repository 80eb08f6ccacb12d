-- A wrk script: asks for one route across the lab's zones, and prints exact totals.
-- Arguments: the number of zones.

local prepared, turn, zones = {}, 0, nil

function init(args)
    zones = tonumber(args[1])
end

local function prepare(i)
    local has_items = wrk.path == "/api" or wrk.path == "/static"
    local path = has_items and ("%s/v1/item%d?key=secret%d"):format(wrk.path, i, i) or wrk.path
    local headers = { Host = ("zone%d.example"):format(i * 7919 % zones), ["User-Agent"] = "lab/1.0 (load)" }
    return wrk.format("GET", path, headers)
end

function request()
    turn = turn % 4096 + 1
    prepared[turn] = prepared[turn] or prepare(turn)
    return prepared[turn]
end

function done(summary)
    local errors = summary.errors
    local failed = errors.connect + errors.read + errors.write + errors.status
    print(("totals %d %d"):format(summary.requests, failed))
end
