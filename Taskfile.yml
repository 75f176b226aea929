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
    desc: Run the tests of the concurrent packages under the race detector; `task race -- ./...` runs all
    vars:
      CONCURRENT: >-
        ./cluster/... ./dispatcher/... ./nodeagent/... ./store/... ./internal/auth/... ./internal/base/...
        ./internal/discovery/... ./internal/job/schedule/... ./internal/server/...
    cmd: CGO_ENABLED=1 go test -race -timeout 60m {{.CLI_ARGS | default .CONCURRENT}}

  lint:
    desc: Lint and vet all code, and check the protos against the last release and against the generated code
    cmds:
      - golangci-lint run
      - go vet -tags host ./...
      - buf lint
      - buf breaking --against pb/released.binpb
      - go mod tidy -diff
      - task: generated

  generated:
    desc: Check that the generated files are those that pb/ gives
    vars:
      FRESH: { sh: mktemp -d }
    cmds:
      - defer: rm -rf {{.FRESH}}
      - buf generate --output {{.FRESH}}
      - |
        for file in $(cd {{.FRESH}} && find . -type f); do
          cmp "{{.FRESH}}/$file" "$file" || { echo "$file is out of date; run task generate" >&2; exit 1; }
        done

  generate:
    desc: Generate the Go code, the HTTP routes and the OpenAPI file from pb/
    cmd: buf generate

  sim:
    desc: Simulate 10,000 new histories of faults; `task sim -- -seed 7` replays one
    cmd: go test ./dispatcher -run 'TestSimulation$' -v -timeout 60m -seeds 10000 -new-seeds {{.CLI_ARGS}}

  explore:
    desc: Run each property test on 20,000 new random cases; a failure prints its seed
    env: { RAPID_SEED: "0", RAPID_CHECKS: "20000" }
    vars:
      PACKAGES: { sh: "git grep -l property.Check -- '*_test.go' | xargs dirname | sort -u | sed 's,^,./,' | xargs" }
    cmd: go test -count 1 -timeout 60m {{.CLI_ARGS | default .PACKAGES}}

  chaos:
    desc: Bring ten minutes of new, real faults and greedy neighbours; needs root, nftables, iproute2 and e2fsprogs
    cmd: go test ./internal/testing/chaos -run Chaos -v -timeout 30m -chaos.length 10m -chaos.seed 0 {{.CLI_ARGS}}

  host:
    desc: Test the .deb on an emulated Debian 13; needs root, qemu and mmdebstrap; `task host -- -run Reboot` picks tests
    cmd: go test -tags host ./internal/testing/host -count 1 -v -timeout 2h {{.CLI_ARGS}}

  bench:
    desc: Measure the built binary; `task bench -- Submit` picks benchmarks by name
    cmd: go test ./internal/testing/bench -run '^$' -bench '{{.CLI_ARGS | default "."}}' -benchtime 1x -timeout 60m
