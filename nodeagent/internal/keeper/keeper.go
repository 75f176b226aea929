package keeper

import (
	"errors"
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
	"muster/nodeagent/internal/baseline"
	"muster/nodeagent/internal/cgroup"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

const (
	// lockTimeout is how long a keeper waits for the one before it to finish exiting.
	lockTimeout = 5 * time.Second
	// attachTimeout is how long a keeper with no tasks waits for its first agent.
	attachTimeout = 10 * time.Second
	// shutdownGrace is how long tasks get between SIGTERM and SIGKILL when their node goes away for good.
	shutdownGrace = 2 * time.Second
)

func socketPath(dataDir string) string  { return filepath.Join(dataDir, "keeper.sock") }
func recordsPath(dataDir string) string { return filepath.Join(dataDir, "keeper.db") }

// keeper is the state of the keeper process, and implements its gRPC service.
type keeper struct {
	pb.UnimplementedKeeperServer

	dataDir string
	records *recordfile.File
	cgroups *cgroup.Root
	bootID  string
	lease   *lease
	log     *slog.Logger
	scanner *scanner

	// maybeIdle is signalled when an agent detaches or the last task ends.
	maybeIdle chan struct{}
	// starts lets the record of a new process, and the answer to its Start, give way to other starts.
	starts groupcommit.PriorityGate
	// recordSlots is a semaphore for starts that have chosen their FIFOs and wait for the disk or a fork slot.
	// In a burst, those behind them can then take the FIFOs of tasks that have ended meanwhile.
	recordSlots chan struct{}
	// forkSlots is a semaphore for starts. More at once would be no faster, and each would hold a thread.
	forkSlots chan struct{}
	// unrecorded is held for reading while an exit status, or output that has been read, exists only in memory.
	unrecorded sync.RWMutex
	// handover is held while the cgroups are released or reclaimed. It is taken before mu.
	handover sync.Mutex

	mu             sync.Mutex                // guards the fields below
	tasks          map[driver.Key]*process   // the latest attempt of each task
	transcriptions map[string]*transcription // those under way, by their file
	spareFIFOs     []string                  // the names of pairs of FIFOs that no task uses
	running        int                       // how many attempts and transcriptions have not ended
	attached       int                       // how many Attach streams are open
	mayExit        bool                      // the first agent has attached, or is overdue
	closing        bool                      // the keeper is exiting, and refuses agents and starts
}

// Run is the keeper process. It returns when it has no agent and no task. An
// ephemeral keeper stops its tasks when its agent goes.
func Run(dataDir string, ephemeral bool, log *slog.Logger) error {
	baseline.ResetProcess()
	// These signals are caught and dropped. If they were ignored, they would stay so in the tasks.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGINT, syscall.SIGHUP, syscall.SIGQUIT, syscall.SIGPIPE)
	// SIGTERM kills the keeper at once, which leaves the tasks for the next one.
	signal.Reset(syscall.SIGTERM)
	// The keeper is started as /proc/self/exe, so ps would show it as "exe".
	_ = os.WriteFile("/proc/self/comm", []byte("muster-keeper"), 0)

	k, err := open(dataDir, cgroup.Open, log)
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

	agentOverdue := time.After(attachTimeout)
	for {
		select {
		case <-k.maybeIdle:
		case <-agentOverdue:
			k.mu.Lock()
			k.mayExit = true
			k.mu.Unlock()
		case err := <-served:
			return err
		}
		k.releaseIfUnattached()
		if k.beginClosing(ephemeral) {
			k.stopAll(shutdownGrace)
			return nil
		}
	}
}

// open locks and loads the records in dataDir, and adopts the tasks that they describe.
func open(dataDir string, openCgroups func(name string, inUse ...cgroup.Group) *cgroup.Root, log *slog.Logger) (*keeper, error) {
	if err := os.MkdirAll(fifoDir(dataDir), 0o700); err != nil {
		return nil, err
	}
	boot, err := bootID()
	if err != nil {
		return nil, err
	}
	records, err := recordfile.Open(recordsPath(dataDir), lockTimeout)
	if err != nil {
		return nil, err
	}
	inherited, err := recordfile.Load[pb.Process](records, "")
	if err != nil {
		return nil, errors.Join(err, records.Close())
	}

	var inUse []cgroup.Group
	for _, record := range inherited {
		if record.Exit == nil {
			inUse = append(inUse, cgroup.Group(record.Cgroup))
		}
	}

	k := &keeper{
		dataDir:        dataDir,
		records:        records,
		cgroups:        openCgroups(cgroupRootName(dataDir), inUse...),
		bootID:         boot,
		lease:          loadLease(dataDir),
		log:            log,
		scanner:        newScanner(),
		maybeIdle:      make(chan struct{}, 1),
		recordSlots:    make(chan struct{}, 64*runtime.NumCPU()),
		forkSlots:      make(chan struct{}, 4*runtime.NumCPU()),
		tasks:          map[driver.Key]*process{},
		transcriptions: map[string]*transcription{},
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.removeUnusedFIFOs(inherited)
	for _, record := range inherited {
		k.superviseLocked(record, (*process).adopt)
	}
	return k, nil
}

func (k *keeper) close() {
	k.cgroups.Close()
	k.records.Close()
}

// beginClosing marks the keeper as closing if nothing needs it any more, and reports whether it did.
func (k *keeper) beginClosing(ephemeral bool) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	agentGone := k.mayExit && k.attached == 0
	keepsTasks := k.running > 0 && !ephemeral
	k.closing = agentGone && !keepsTasks
	return k.closing
}

// stopAll stops every task and waits until they are gone.
func (k *keeper) stopAll(grace time.Duration) {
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
