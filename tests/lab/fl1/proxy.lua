-- The FL1 stand-in: the same work as ../fl2, on NGINX and LuaJIT.

local RULES_PER_REQUEST = 400

local byte, find, sub = string.byte, string.find, string.sub

local zones, rules = {}, {}
local proxy = {}

function proxy.load(dir)
    for line in io.lines(dir .. "/zones.txt") do
        local host, id, first_rule = line:match("(%S+) (%d+) (%d+)")
        zones[host] = { id = tonumber(id), first_rule = tonumber(first_rule) }
    end
    for line in io.lines(dir .. "/rules.txt") do
        local name, field, needle, score, successor = line:match("(%S+) (%d+) (%S+) (%d+) (%d+)")
        rules[#rules + 1] = {
            name = name,
            field = tonumber(field) + 1,
            needle = needle,
            score = tonumber(score),
            next = tonumber(successor),
        }
    end
end

local function salt_of(path, count)
    local hash = 0
    for i = 1, #path do
        hash = (hash * 31 + byte(path, i)) % count
    end
    return hash
end

-- Each rule names its successor, so the look-ups depend on each other.
local function score_request(zone, fields)
    local count = #rules
    local salt = salt_of(fields[1], count)
    local at, score = (zone.first_rule + salt) % count, 0
    for step = 1, RULES_PER_REQUEST do
        local rule = rules[at + 1]
        if find(fields[rule.field], rule.needle, 1, true) and sub(rule.name, 1, 3) ~= "log" then
            score = score + rule.score
        end
        at = (rule.next + salt + step) % count
    end
    return score
end

function proxy.reply(status, body)
    ngx.status = status
    ngx.header["content-type"] = "text/plain"
    ngx.header["content-length"] = #body
    ngx.print(body)
    return ngx.exit(ngx.HTTP_OK)
end

function proxy.access()
    local var = ngx.var
    local host, path = var.http_host or "", var.uri
    local zone = zones[host]
    if not zone then
        return proxy.reply(421, "unknown zone\n")
    end
    local ctx = ngx.ctx
    ctx.zone = zone.id
    if sub(path, 1, 4) == "/api" then
        ctx.score = score_request(zone, { path, var.http_user_agent or "", host })
    end
end

function proxy.rewrite_headers()
    local ctx, header = ngx.ctx, ngx.header
    header["x-origin-secret"] = nil
    header["x-zone"] = ctx.zone
    header["x-score"] = ctx.score
end

return proxy
