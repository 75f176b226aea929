version: v2
plugins:
  - local: [go, -C, tools, tool, protoc-gen-go]
    out: .
    opt: paths=source_relative
  - local: [go, -C, tools, tool, protoc-gen-go-grpc]
    out: .
    opt: paths=source_relative
  - local: [go, -C, tools, tool, protoc-gen-grpc-gateway]
    out: internal/server/httpapi
    opt: [paths=source_relative, standalone=true, grpc_api_configuration=../pb/http.yaml]
  - local: [go, -C, tools, tool, protoc-gen-openapiv2]
    out: .
    strategy: all
    opt:
      - grpc_api_configuration=../pb/http.yaml
      - openapi_configuration=../pb/openapi.yaml
      - allow_merge=true
      - merge_file_name=internal/server/httpapi/muster
      - json_names_for_fields=false
      - openapi_naming_strategy=simple
      - simple_operation_ids=true
      - disable_service_tags=true
      - omit_enum_default_value=true
