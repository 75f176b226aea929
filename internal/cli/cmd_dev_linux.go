package cli

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/urfave/cli/v2"
	"golang.org/x/sync/errgroup"

	"muster/cluster"
	"muster/internal/base/datadir"
	"muster/internal/base/freeport"
	"muster/internal/base/textfmt"
	"muster/internal/job/hcl"
	"muster/nodeagent"
	"muster/pb"
)

const (
	maxDevNodes = 25
	// devSettleTimeout is how long a job has to start before its status is printed anyway.
	devSettleTimeout = 2 * time.Second
)

func devCommand() *command {
	return &command{
		name:    "dev",
		args:    "[FILE...]",
		summary: "Run a throwaway cluster on this machine, and job files on it, until Ctrl-C",
		example: "muster dev --nodes 3 examples/hello.hcl",
		flags: jobFileFlags(
			&cli.StringFlag{Name: "nodes", Value: "1", DefaultText: "1", Usage: "start `N` nodes"},
			namespaceFlag(),
		),
		run: runDev,
	}
}

func runDev(in *invocation) error {
	nodes, err := strconv.Atoi(in.String("nodes"))
	if err != nil || nodes < 1 || nodes > maxDevNodes {
		return flagErrorf("nodes", "must be from 1 to %d, not %q", maxDevNodes, in.String("nodes"))
	}
	var jobs []*hcl.File
	for _, path := range in.Args().Slice() {
		job, err := in.readJobFile(path)
		if err != nil {
			return err
		}
		jobs = append(jobs, job)
	}

	removeAbandonedDevClusters()
	root, err := os.MkdirTemp("", datadir.DevPattern)
	if err != nil {
		return err
	}
	// The lock tells a later `muster dev` that this cluster is not abandoned.
	unlock, err := datadir.Lock(root)
	if err != nil {
		return err
	}
	defer unlock()

	// A closed terminal or pipe ends the cluster as Ctrl-C does. SIGPIPE also comes
	// for any broken socket, so it is only kept from killing the process, and a
	// closed pipe shows as an error from a write.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	userCtx, stop := signal.NotifyContext(in.ctx, syscall.SIGHUP)
	defer stop()

	d := &devCluster{invocation: in, root: root, stop: stop}
	d.group, in.ctx = errgroup.WithContext(userCtx)
	d.group.Go(func() error { return d.run(nodes, jobs) })
	runErr := d.group.Wait()
	if userCtx.Err() != nil {
		in.notef("Stopping the tasks and removing the cluster.")
		runErr = nil
	}

	removeErr := removeDevCluster(root)
	return cmp.Or(runErr, removeErr)
}

// devCluster is a cluster whose nodes all run in this process.
type devCluster struct {
	*invocation
	// root holds the data directories of the nodes.
	root string
	// group runs the nodes. An error from any of them ends the invocation's context.
	group *errgroup.Group
	// stop ends the cluster as Ctrl-C does.
	stop func()
}

// run starts the nodes and the jobs, and prints the jobs' output until the context ends.
func (d *devCluster) run(nodes int, jobs []*hcl.File) error {
	if err := d.startNode(1, ""); err != nil {
		return err
	}
	c, err := dialLocalNode(devNodeDir(d.root, 1))
	if err != nil {
		return err
	}
	defer c.close()
	if err := d.joinOtherNodes(c, nodes); err != nil {
		return err
	}
	d.notef("A cluster of %s is up. Other muster commands on this machine will find it. Ctrl-C removes it.",
		textfmt.Count(nodes, "node"))

	signIn, err := d.createSignIn(c, "")
	if err != nil {
		return err
	}
	d.notef("Its console is at %s (the link signs in once; `muster ui` opens it again)", signInLink(signIn))

	var submitted []*pb.JobRef
	for _, job := range jobs {
		change, err := c.SubmitJob(d.ctx, &pb.SubmitJobRequest{Source: job.Source, RequestId: newRequestID()})
		if err != nil {
			return err
		}
		d.printReceipt(change)
		submitted = append(submitted, change.Job)
	}

	var followers errgroup.Group
	for _, job := range submitted {
		followers.Go(func() error { return d.showJob(c, job) })
	}
	_ = followers.Wait() // They say what went wrong, and the cluster stays up to be looked at.
	<-d.ctx.Done()
	return nil
}

// startNode starts node n in the background. The first one has no token, and serves the console.
func (d *devCluster) startNode(n int, joinToken string) error {
	address, err := freeport.Pair()
	if err != nil {
		return err
	}
	dir := devNodeDir(d.root, n)
	name := filepath.Base(dir)
	log := slog.New(slog.NewTextHandler(d.stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))

	var http cluster.HTTPConfig
	if n == 1 {
		http.Listen = "127.0.0.1:0"
	}
	d.group.Go(func() error {
		return cluster.Run(d.ctx, cluster.Config{
			DataDir:      dir,
			Name:         name,
			Listen:       address,
			HTTP:         http,
			Join:         joinToken,
			Ephemeral:    true,
			Quota:        cluster.DefaultQuota,
			CertLifetime: cluster.DefaultCertLifetime,
			Info:         &pb.NodeInfo{Datacenter: defaultDatacenter, Drivers: usableDrivers()},
			Log:          log.With("node", name),
		})
	})
	return nil
}

// joinOtherNodes starts the nodes after the first, and waits until all are connected.
func (d *devCluster) joinOtherNodes(c *client, nodes int) error {
	if err := d.awaitNodes(c, 1); err != nil {
		return err
	}
	created, err := c.CreateToken(d.ctx, &pb.CreateTokenRequest{Role: pb.TokenRecord_member})
	if err != nil {
		return err
	}
	for n := 2; n <= nodes; n++ {
		if err := d.startNode(n, created.Token); err != nil {
			return err
		}
	}
	return d.awaitNodes(c, nodes)
}

func (d *devCluster) awaitNodes(c *client, want int) error {
	isDisconnected := func(n *pb.Node) bool { return !n.Connected }
	for {
		list, err := c.ListNodes(d.ctx, &pb.ListNodesRequest{})
		if err != nil {
			return err
		}
		if len(list.Nodes) == want && !slices.ContainsFunc(list.Nodes, isDisconnected) {
			return nil
		}
		time.Sleep(5 * time.Millisecond)
	}
}

// showJob prints where a job runs once it has settled, and then follows its output.
func (d *devCluster) showJob(c *client, job *pb.JobRef) error {
	s, err := d.awaitSettled(c, job)
	if err != nil {
		return err
	}
	d.printf("")
	d.printJob(s)
	d.printf("")

	d.group.Go(func() error {
		d.followProblems(c, job)
		return nil
	})
	err = d.printLogs(d.ctx, c, job, &pb.LogOptions{Follow: true}, logStyle{})
	switch {
	case errors.Is(err, syscall.EPIPE):
		d.stop()
	case err != nil && d.ctx.Err() == nil:
		d.notef("%s: %v", job.Name, err)
	}
	return err
}

// awaitSettled returns a job's status once all of it runs, or its runs have
// ended, or devSettleTimeout has passed.
func (d *devCluster) awaitSettled(c *client, ref *pb.JobRef) (*pb.JobStatus, error) {
	deadline := time.Now().Add(devSettleTimeout)
	for {
		s, err := c.GetJob(d.ctx, &pb.GetJobRequest{Job: ref, MaxAllocs: maxListedAllocs})
		if err != nil {
			return nil, err
		}
		job := s.Job
		running := job.AllocsRunning > 0 && job.AllocsRunning >= job.AllocsWanted
		ended := isBatchType(job.Type) && job.RunsLive == 0
		if running || ended || time.Now().After(deadline) {
			return s, nil
		}
		time.Sleep(20 * time.Millisecond)
	}
}

// followProblems says why a job's tasks fail, which their output alone would not.
func (d *devCluster) followProblems(c *client, job *pb.JobRef) {
	display := newPlainProgressDisplay(d.stderr)
	// The stream fails if the job is purged, which is no reason to end the cluster.
	_ = readStream(d.ctx, c, jobStatusStream(c, job), func(s *pb.JobStatus) error {
		display.printNewHoldups(jobHoldups(s))
		return nil
	})
}

// removeDevCluster ends the tasks of a cluster whose nodes have stopped, and removes its files.
func removeDevCluster(root string) error {
	var err error
	for n := 1; n <= maxDevNodes; n++ {
		err = errors.Join(err, nodeagent.Sweep(devNodeDir(root, n), ""))
	}
	if err == nil {
		err = os.RemoveAll(root)
	}
	if err != nil {
		return fmt.Errorf("cleaning up %s: %w", root, err)
	}
	return nil
}

// removeAbandonedDevClusters cleans up after clusters that were killed outright.
func removeAbandonedDevClusters() {
	for _, root := range datadir.DevClusters() {
		if _, err := os.Stat(devNodeDir(root, 1)); err != nil {
			continue // It is only just starting, and may not hold its lock yet.
		}
		unlock, err := datadir.Lock(root)
		if err != nil {
			continue // It is running.
		}
		_ = removeDevCluster(root) // What stays is tried again next time.
		unlock()
	}
}
