version: "3"

tasks:
  build:
    desc: Build bin/muster
    env: { CGO_ENABLED: "0" }
    cmd: go build -trimpath -o bin/muster .

  dist:
    desc: Build archives, .deb packages and checksums into dist/; `task dist -- linux/amd64` picks targets
    cmd: packaging/dist.sh {{.CLI_ARGS}}

  test:
    desc: Run every test
    cmd: go test ./...

  race:
    desc: Run every test under the race detector; with MUSTER_TEST_RACE=1 the built binary has it too
    cmd: go test -race -count 1 -timeout 60m {{.CLI_ARGS | default "./..."}}

  lint:
    desc: Lint and vet all code, and check that the protos keep to those of the last release
    cmds:
      - golangci-lint run
      - go vet ./...
      - buf lint
      - buf breaking --against pb/released.binpb

  generate:
    desc: Generate the Go code, the HTTP routes and the OpenAPI file from pb/
    cmd: buf generate

  sim:
    desc: Simulate 10,000 histories of faults; `task sim -- -seed 7` replays one
    cmd: go test ./dispatcher -run 'TestSimulation$' -timeout 60m -seeds 10000 {{.CLI_ARGS}}

  explore:
    desc: Plan 20,000 new random histories, and check each commit; a failure prints its seed
    cmd: go test ./reconciler -run AnyHistory -timeout 60m -rapid.checks 20000 {{.CLI_ARGS}}

  chaos:
    desc: Bring ten minutes of real faults on five nodes; needs root, nftables and iproute2
    cmd: go test ./internal/testing/chaos -run Chaos -v -timeout 30m -chaos.length 10m {{.CLI_ARGS}}

  bench:
    desc: Measure the built binary; `task bench -- Submit` picks benchmarks by name
    cmd: go test ./internal/testing/bench -run '^$' -bench '{{.CLI_ARGS | default "."}}' -benchtime 1x -timeout 60m
