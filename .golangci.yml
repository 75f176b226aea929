version: "2"

run:
  build-tags: [host]

linters:
  default: standard
  enable:
    - bodyclose
    - depguard
    - errorlint
    - forbidigo
    - gocritic
    - misspell
    - nolintlint
    - revive
    - unconvert
    - unparam
  settings:
    forbidigo:
      forbid:
        - { pattern: '\.GetDocker$', msg: go by what the driver can do }
        - { pattern: '^rapid\.Check$', msg: property.Check has a fixed seed }
    nolintlint:
      require-explanation: true
      require-specific: true
    depguard:
      # One rule for each layer, from the bottom up. Each lists all of ours
      # that the layer may import. Tests may wire anything together.
      rules:
        pb:
          files: ["${base-path}/pb/*.go", "!$test"]
          deny: [{ pkg: muster/, desc: pb imports nothing of ours }]
        base:
          files: ["${base-path}/internal/base/**", "${base-path}/internal/release/**", "!$test"]
          list-mode: lax
          allow: [muster/internal/base]
          deny: [{ pkg: muster/, desc: these know nothing of Muster }]
        auth:
          files: ["${base-path}/internal/auth/**", "!$test"]
          list-mode: lax
          allow: [muster/pb, muster/internal/base, muster/internal/auth]
          deny: [{ pkg: muster/, desc: auth is below the core }]
        job:
          files: ["${base-path}/internal/job/**", "!$test"]
          list-mode: lax
          allow: [muster/pb, muster/internal/base, muster/internal/job]
          deny: [{ pkg: muster/, desc: the job model is below the core }]
        leaves:
          files: ["${base-path}/internal/backup/**", "${base-path}/internal/metrics/**", "${base-path}/internal/usage/**", "${base-path}/internal/ingress/**", "${base-path}/internal/health/problem/**", "!$test"]
          list-mode: lax
          allow: [muster/pb, muster/internal/base, muster/internal/release]
          deny: [{ pkg: muster/, desc: these are below the core }]
        store:
          files: ["${base-path}/store/**", "!$test"]
          list-mode: lax
          allow: [muster/pb, muster/store]
          deny: [{ pkg: muster/, desc: the store imports only pb }]
        discovery:
          files: ["${base-path}/internal/discovery/**", "!$test"]
          list-mode: lax
          allow: [muster/pb, muster/internal/base, muster/internal/auth, muster/internal/job, muster/internal/metrics, muster/internal/release, muster/store, muster/internal/discovery]
          deny: [{ pkg: muster/, desc: discovery only reads the store }]
        health:
          files: ["${base-path}/internal/health/*.go", "!$test"]
          list-mode: lax
          allow: [muster/pb, muster/internal/base, muster/internal/job, muster/store, muster/internal/health]
          deny: [{ pkg: muster/, desc: health only reads the store }]
        reconciler:
          files: ["${base-path}/reconciler/**", "!$test"]
          list-mode: lax
          allow: [muster/pb, muster/internal/base, muster/internal/auth, muster/internal/job, muster/internal/metrics, muster/internal/release, muster/store, muster/reconciler]
          deny: [{ pkg: muster/, desc: the reconciler meets the rest in the store }]
        dispatcher:
          files: ["${base-path}/dispatcher/**", "!$test"]
          list-mode: lax
          allow: [muster/pb, muster/internal/base, muster/internal/auth, muster/internal/job, muster/internal/metrics, muster/internal/release, muster/store, muster/internal/discovery, muster/internal/usage, muster/dispatcher]
          deny: [{ pkg: muster/, desc: the dispatcher meets the reconciler in the store }]
        nodeagent:
          files: ["${base-path}/nodeagent/**", "!$test"]
          list-mode: lax
          allow: [muster/pb, muster/internal/base, muster/internal/auth, muster/internal/job, muster/internal/metrics, muster/internal/release, muster/internal/ingress, muster/nodeagent]
          deny: [{ pkg: muster/, desc: an agent knows the cluster through gRPC alone }]
        ingress:
          files: ["${base-path}/internal/server/ingress/**", "!$test"]
          list-mode: lax
          allow: [muster/pb, muster/internal/base, muster/internal/auth, muster/internal/metrics, muster/store, muster/internal/discovery, muster/internal/ingress]
          deny: [{ pkg: muster/, desc: the ingress follows the store and the catalog }]
        control:
          files: ["${base-path}/internal/server/control/**", "!$test"]
          list-mode: lax
          allow: [muster/pb, muster/internal/base, muster/internal/auth, muster/internal/job, muster/internal/metrics, muster/internal/release, muster/store, muster/internal/discovery, muster/internal/health, muster/reconciler, muster/dispatcher, muster/internal/server/ingress, muster/internal/server/control]
          deny: [{ pkg: muster/, desc: the control API is above the core and below the wiring }]
        http:
          files: ["${base-path}/internal/server/httpapi/**", "${base-path}/internal/server/web/**", "!$test"]
          list-mode: lax
          allow: [muster/pb, muster/internal/base, muster/internal/auth, muster/internal/job, muster/internal/metrics, muster/internal/release, muster/internal/health/problem, muster/internal/server/httpapi, muster/internal/server/web]
          deny: [{ pkg: muster/, desc: an HTTP front is a gRPC client }]
        cluster:
          files: ["${base-path}/cluster/**", "!$test"]
          deny:
            - { pkg: muster/internal/cli, desc: the command line is above the wiring }
            - { pkg: muster/internal/testing, desc: rigs are for tests }
        cli:
          files: ["${base-path}/internal/cli/**", "!$test"]
          list-mode: lax
          allow: [muster/pb, muster/internal/base, muster/internal/auth, muster/internal/job, muster/internal/metrics, muster/internal/release, muster/internal/health/problem, muster/internal/backup, muster/cluster, muster/nodeagent, muster/internal/cli]
          deny: [{ pkg: muster/, desc: a command starts a node or is a gRPC client }]
        testing:
          files: ["${base-path}/internal/testing/**", "!$test"]
          list-mode: lax
          allow: [muster/pb, muster/internal/base, muster/internal/auth, muster/internal/job, muster/internal/metrics, muster/internal/release, muster/nodeagent, muster/internal/testing]
          deny: [{ pkg: muster/, desc: a rig drives the built binary }]
  exclusions:
    generated: strict
    presets: [std-error-handling]
    rules:
      - linters: [forbidigo]
        text: GetDocker
        path: nodeagent/internal/driver/docker/
      - linters: [forbidigo]
        path: internal/testing/property/
      - linters: [revive]
        text: "exported: exported method"
        path: (internal/server/control|nodeagent/internal/(keeper|driver/.*))/ # they implement the documented calls in pb/, or driver.Driver

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [muster]
