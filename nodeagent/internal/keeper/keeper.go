// Package keeper is the process that is parent to all of a node's process
// tasks. It starts them, drains their output and records their exits, and
// decides nothing: that is the agent's part, through Client.
//
// Either can be killed without harm to a task. The keeper's records are on
// disk before it acts on them, and a new keeper adopts what the last one left.
package keeper

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"sync"
	"syscall"
	"time"

	"google.golang.org/grpc"

	"muster/internal/base/groupcommit"
	"muster/internal/base/recordfile"
	"muster/internal/base/unixsock"
	"muster/nodeagent/internal/cgroup"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

const (
	// lockPatience is how long a keeper waits for the one before it to finish exiting.
	lockPatience = 5 * time.Second
	// attachPatience is how long a keeper with no tasks waits for its first agent.
	attachPatience = 10 * time.Second
	// dismissGrace is how long an ephemeral node's tasks get to end by themselves.
	dismissGrace = 2 * time.Second
)

func socketPath(dataDir string) string { return filepath.Join(dataDir, "keeper.sock") }

type keeper struct {
	pb.UnimplementedKeeperServer

	dataDir string
	records *recordfile.File
	cgroups *cgroup.Root
	bootID  string
	log     *slog.Logger
	scanner scanner
	changed chan struct{}    // receives when the keeper may have become idle
	rush    groupcommit.Rush // of starts
	forking chan struct{}    // holds a value for each start that is under way
	// unrecorded is held for reading while something is known only in memory: output that has been read, or an exit.
	unrecorded sync.RWMutex

	mu       sync.Mutex // guards the fields below
	tasks    map[driver.Key]*process
	spare    []string // names of FIFOs that no task has
	running  int
	attached int
	awaited  bool // its first agent has come, or is overdue
	closing  bool
}

// Run is the keeper process. It returns when it has no agent and no task. An
// ephemeral keeper ends its tasks when its agent goes.
func Run(dataDir string, ephemeral bool, log *slog.Logger) error {
	// Catching these also gives tasks their default actions, even if the agent
	// was started with them ignored, as a shell's & and nohup do.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGINT, syscall.SIGHUP, syscall.SIGQUIT, syscall.SIGPIPE)
	signal.Reset(syscall.SIGTERM)                                   // dying leaves the tasks for the next keeper
	_ = os.WriteFile("/proc/self/comm", []byte("muster-keeper"), 0) // else ps shows "exe"

	k, err := open(dataDir, log)
	if err != nil {
		return err
	}
	defer k.close()
	listener, err := unixsock.Listen(socketPath(dataDir))
	if err != nil {
		return err
	}
	server := grpc.NewServer()
	pb.RegisterKeeperServer(server, k)
	served := make(chan error, 1)
	go func() { served <- server.Serve(listener) }()
	defer server.Stop()

	firstAgent := time.After(attachPatience)
	for {
		overdue := false
		select {
		case <-k.changed:
		case <-firstAgent:
			overdue = true
		case err := <-served:
			return err
		}
		k.mu.Lock()
		k.awaited = k.awaited || overdue
		k.closing = k.awaited && k.attached == 0 && (k.running == 0 || ephemeral)
		closing := k.closing
		k.mu.Unlock()
		if closing {
			k.dismiss(dismissGrace)
			return nil
		}
	}
}

// Sweep kills the tasks that a node has left, and removes their cgroups. It
// first waits for the node's keeper, which must be ephemeral or dead, to be gone.
func Sweep(dataDir string) error { return sweep(dataDir, 0) }

func sweep(dataDir string, grace time.Duration) error {
	if _, err := os.Stat(recordsPath(dataDir)); errors.Is(err, os.ErrNotExist) {
		return nil
	}
	k, err := open(dataDir, slog.New(slog.DiscardHandler))
	if err != nil {
		return err
	}
	defer k.close()
	k.dismiss(grace)
	return nil
}

// Dismiss ends the keeper of a node that has left its cluster, and all of its tasks.
func Dismiss(dataDir string) error {
	if pid := unixsock.Listener(socketPath(dataDir)); pid > 0 {
		_ = syscall.Kill(pid, syscall.SIGTERM) // it may have gone by itself
	}
	return sweep(dataDir, dismissGrace)
}

func recordsPath(dataDir string) string { return filepath.Join(dataDir, "keeper.db") }

func open(dataDir string, log *slog.Logger) (*keeper, error) {
	if err := os.MkdirAll(filepath.Join(dataDir, "fifo"), 0o700); err != nil {
		return nil, err
	}
	boot, err := bootID()
	if err != nil {
		return nil, err
	}
	records, err := recordfile.Open(recordsPath(dataDir), lockPatience)
	if err != nil {
		return nil, err
	}
	left, err := recordfile.Load[pb.Process](records, "")
	if err != nil {
		return nil, errors.Join(err, records.Close())
	}
	k := &keeper{
		dataDir: dataDir,
		records: records,
		cgroups: cgroup.Open(fmt.Sprintf("muster-%.6x", sha256.Sum256([]byte(dataDir)))),
		bootID:  boot,
		log:     log,
		forking: make(chan struct{}, 2*runtime.NumCPU()),
		changed: make(chan struct{}, 1),
		tasks:   map[driver.Key]*process{},
	}
	k.scanner.init()
	k.mu.Lock()
	defer k.mu.Unlock()
	k.dropFifos(left)
	for _, record := range left {
		k.supervise(record, (*process).adopt)
	}
	return k, nil
}

func (k *keeper) close() {
	k.cgroups.Close()
	k.records.Close()
}

// dismiss ends every task and waits until they are gone.
func (k *keeper) dismiss(grace time.Duration) {
	k.mu.Lock()
	var all []*process
	for _, p := range k.tasks {
		all = append(all, p)
		p.requestStop(syscall.SIGTERM, grace)
	}
	k.mu.Unlock()
	for _, p := range all {
		<-p.ended
	}
}

// await returns a process's record once it has reached a stage.
func await(ctx context.Context, p *process, stage <-chan struct{}) (*pb.Process, error) {
	select {
	case <-stage:
		return p.record.Load(), nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}
