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
	"google.golang.org/grpc"

	"muster/cluster"
	"muster/internal/base/datadir"
	"muster/internal/base/freeport"
	"muster/internal/base/textfmt"
	"muster/internal/job/jobspec"
	"muster/nodeagent"
	"muster/pb"
)

const maxDevNodes = 25

func devCommand() *command {
	return &command{
		name: "dev", words: "[FILE...]", summary: "Run a throwaway cluster on this machine, and job files on it, until Ctrl-C",
		example: "muster dev --nodes 3 examples/hello.hcl",
		flags:   fileFlags(&cli.StringFlag{Name: "nodes", Value: "1", DefaultText: "1", Usage: "start `N` nodes"}, namespaceFlag()),
		run:     runDev,
	}
}

func runDev(in *invocation) (err error) {
	nodes, err := strconv.Atoi(in.String("nodes"))
	if err != nil || nodes < 1 || nodes > maxDevNodes {
		return exitf(exitUsage, "--nodes must be from 1 to %d, not %q", maxDevNodes, in.String("nodes"))
	}
	var files []*jobspec.Job
	for _, path := range in.Args().Slice() {
		file, err := in.readJob(path)
		if err != nil {
			return err
		}
		files = append(files, file)
	}

	sweepAbandoned()
	root, err := os.MkdirTemp("", datadir.DevPattern)
	if err != nil {
		return err
	}
	unlock, err := datadir.Lock(root)
	if err != nil {
		return err
	}
	defer unlock()
	defer func() { err = cmp.Or(err, sweep(root)) }()

	// A closed terminal or pipe ends it as Ctrl-C does. The pipe shows as an error
	// from a write, because SIGPIPE also comes for any broken socket.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	asked, stop := signal.NotifyContext(in.ctx, syscall.SIGHUP)
	defer stop()
	d := &dev{invocation: in, root: root, stop: stop}
	d.group, in.ctx = errgroup.WithContext(asked)
	d.group.Go(func() error { return d.run(nodes, files) })
	if err := d.group.Wait(); asked.Err() == nil {
		return err
	}
	in.say("Stopping the tasks and removing the cluster.")
	return nil
}

// dev is a cluster whose nodes all run in this process.
type dev struct {
	*invocation
	root  string
	group *errgroup.Group
	stop  func()
}

func (d *dev) run(nodes int, files []*jobspec.Job) error {
	if err := d.startNode(1, ""); err != nil {
		return err
	}
	c, err := dial(devNodeDir(d.root, 1))
	if err != nil {
		return err
	}
	defer c.close()
	if err := d.awaitNodes(c, 1); err != nil {
		return err
	}
	token, err := c.CreateToken(d.ctx, &pb.CreateTokenRequest{Role: pb.TokenRecord_member})
	for n := 2; n <= nodes && err == nil; n++ {
		err = d.startNode(n, token.Token)
	}
	if err == nil {
		err = d.awaitNodes(c, nodes)
	}
	if err != nil {
		return err
	}
	d.say("A cluster of %s is up. Other muster commands on this machine will find it. Ctrl-C removes it.", textfmt.Count(nodes, "node"))
	console, err := d.signIn(c, "")
	if err != nil {
		return err
	}
	d.say("Its console is at %s (the link signs in once; `muster ui` opens it again)", signInLink(console))

	var jobs []*pb.JobRef
	for _, file := range files {
		change, err := c.SubmitJob(d.ctx, &pb.SubmitJobRequest{Source: file.Source, RequestId: requestID()})
		if err != nil {
			return err
		}
		d.announce(change)
		jobs = append(jobs, change.Job)
	}
	var followers errgroup.Group
	for _, job := range jobs {
		followers.Go(func() error { return d.followJob(c, job) })
	}
	_ = followers.Wait() // they say what went wrong, and the cluster stays up to be looked at
	<-d.ctx.Done()
	return nil
}

func (d *dev) startNode(n int, token string) error {
	address, err := freeport.Pair()
	if err != nil {
		return err
	}
	dir := devNodeDir(d.root, n)
	log := slog.New(slog.NewTextHandler(d.err, &slog.HandlerOptions{Level: slog.LevelWarn}))
	var http cluster.HTTPConfig
	if n == 1 {
		http.Listen = "127.0.0.1:0"
	}
	d.group.Go(func() error {
		return cluster.Run(d.ctx, cluster.Config{
			DataDir: dir, Name: filepath.Base(dir), Listen: address, HTTP: http, Join: token, Ephemeral: true,
			Quota: cluster.DefaultQuota, CertLifetime: cluster.DefaultCertLifetime,
			Info: &pb.NodeInfo{Datacenter: defaultDatacenter, Drivers: usableDrivers()},
			Log:  log.With("node", filepath.Base(dir)),
		})
	})
	return nil
}

func (d *dev) awaitNodes(c *client, n int) error {
	for {
		list, err := c.ListNodes(d.ctx, &pb.ListNodesRequest{})
		if err != nil || len(list.Nodes) == n && !slices.ContainsFunc(list.Nodes, func(n *pb.Node) bool { return !n.Connected }) {
			return err
		}
		time.Sleep(5 * time.Millisecond)
	}
}

// followJob prints where a job runs once it has settled, and then its output.
func (d *dev) followJob(c *client, job *pb.JobRef) error {
	var status *pb.JobStatus
	var err error
	for deadline := time.Now().Add(2 * time.Second); ; time.Sleep(20 * time.Millisecond) {
		if status, err = c.GetJob(d.ctx, &pb.GetJobRequest{Job: job, MaxAllocs: allocsShown}); err != nil {
			return err
		}
		if j := status.Job; j.AllocsRunning > 0 && j.AllocsRunning >= j.AllocsWanted || j.Type >= pb.JobSpec_batch && j.RunsLive == 0 || time.Now().After(deadline) {
			break
		}
	}
	d.print("")
	d.printJob(status)
	d.print("")
	d.group.Go(func() error { return d.tellTrouble(c, job) })
	if err = d.printLogs(d.ctx, c, job, &pb.LogOptions{Follow: true}, logStyle{}); errors.Is(err, syscall.EPIPE) {
		d.stop()
	} else if err != nil && d.ctx.Err() == nil {
		d.say("%s: %v", job.Name, err)
	}
	return err
}

// tellTrouble says why a job's tasks fail, which their output alone would not.
func (d *dev) tellTrouble(c *client, job *pb.JobRef) error {
	p := newProgress(d.err)
	_ = receive(d.ctx, c, func() (grpc.ServerStreamingClient[pb.JobStatus], error) {
		return c.WatchJob(d.ctx, &pb.GetJobRequest{Job: job, MaxAllocs: troubleShown})
	}, func(s *pb.JobStatus) error {
		p.tellTroubles(troubles(s))
		return nil
	})
	return nil // a job that is purged is no reason to end the cluster
}

// sweep ends what is left of a cluster whose nodes have stopped, and removes its files.
func sweep(root string) error {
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

// sweepAbandoned cleans up after clusters that were killed outright.
func sweepAbandoned() {
	for _, root := range datadir.DevClusters() {
		if _, err := os.Stat(devNodeDir(root, 1)); err != nil {
			continue // it is only just starting, and may not hold its lock yet
		}
		if unlock, err := datadir.Lock(root); err == nil {
			_ = sweep(root) // what stays is tried again next time
			unlock()
		}
	}
}
