provider: file
upstreams:
  DEFAULT:
    paths:
      /:
        healthcheck: false
        servers:
          - "@ORIGIN@"
