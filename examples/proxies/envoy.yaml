# envoy -c envoy.yaml. Clients use port 8088. They pass through the recorder on 8080 while its admin port,
# 9090, says that it is ready, and otherwise go straight to the server on 8000.
static_resources:
  listeners:
    - name: llm
      address:
        socket_address: {address: 127.0.0.1, port_value: 8088}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: llm
                stream_idle_timeout: 3600s
                upgrade_configs:
                  - upgrade_type: websocket
                http_filters:
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                route_config:
                  virtual_hosts:
                    - name: llm
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          route:
                            cluster: llm
                            # The default, 15 s, would cut long replies.
                            timeout: 0s
                            # This covers the moment before a health check notices. Never add `reset` or
                            # `5xx`: they resend a request that the server may have begun.
                            retry_policy:
                              retry_on: connect-failure
                              num_retries: 1
                              retry_priority:
                                name: envoy.retry_priorities.previous_priorities
                                typed_config:
                                  "@type": type.googleapis.com/envoy.extensions.retry.priority.previous_priorities.v3.PreviousPrioritiesConfig
                                  update_frequency: 1
  clusters:
    - name: llm
      type: STATIC
      connect_timeout: 1s
      # The defaults allow 1,024 streams, and three retries at a time.
      circuit_breakers:
        thresholds:
          - {max_connections: 16384, max_pending_requests: 16384, max_requests: 16384, max_retries: 16384}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http_protocol_options: {}}
          # A POST fails if it is written to a kept connection just as a draining recorder closes it.
          common_http_protocol_options: {max_requests_per_connection: 1}
      health_checks:
        - http_health_check: {path: /readyz}
          interval: 1s
          no_traffic_interval: 1s
          timeout: 1s
          unhealthy_threshold: 2
          healthy_threshold: 1
      load_assignment:
        cluster_name: llm
        endpoints:
          - priority: 0
            lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: 127.0.0.1, port_value: 8080}
                  health_check_config: {port_value: 9090}
          - priority: 1
            lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: 127.0.0.1, port_value: 8000}
                  health_check_config: {disable_active_health_check: true}
