-- A wrk script: asks for one route across the lab's zones, and prints exact totals.
-- Arguments: the number of zones, and perhaps the milliseconds that each connection waits between requests.

local prepared, turn, zones = {}, 0, nil

function init(args)
    zones = tonumber(args[1])
    local pause = tonumber(args[2])
    delay = pause and function() return pause end
end

-- Zipf's law, as at an edge: the zone of rank r gets traffic in proportion to 1/r. Steps of the golden ratio cover
-- the range from 0 to 1 evenly, and the multiplier keeps a zone's rank apart from its number.
local function zone_of(i)
    local rank = math.floor(zones ^ (i * 0.6180339887498949 % 1))
    return rank * 7919 % zones
end

local function prepare(i)
    local has_items = wrk.path == "/api" or wrk.path == "/static"
    local path = has_items and ("%s/v1/item%d?key=secret%d"):format(wrk.path, i, i) or wrk.path
    local headers = { Host = ("zone%d.example"):format(zone_of(i)), ["User-Agent"] = "lab/1.0 (load)" }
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
