package docker

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/client"

	"muster/internal/base/loop"
	"muster/nodeagent/internal/driver"
)

// This file removes the containers that nothing accounts for.

// removeStrays removes those of this node's containers that belong to no live alloc, or to an attempt that is over.
// It returns how many there were. The removal of some may have been under way, and may still be.
func (d *Driver) removeStrays(ctx context.Context) (found int, err error) {
	ours := client.Filters{}.Add("label", dataDirLabel+"="+d.config.DataDir, nodeLabel+"="+d.config.NodeName)
	list, err := d.engine().ContainerList(ctx, client.ContainerListOptions{All: true, Filters: ours})
	if err != nil {
		return 0, err
	}

	var errs []error
	for _, c := range list.Items {
		if d.isStray(c.Labels) {
			d.config.Log.Debug("removing a stray container", "names", c.Names)
			errs = append(errs, ensureRemoved(ctx, d.engine(), c.ID))
		}
	}
	return len(errs), errors.Join(errs...)
}

// clearStrays is removeStrays that also waits, for a few seconds at most, for the removals that were under way.
func (d *Driver) clearStrays(ctx context.Context) error {
	for delay := 10 * time.Millisecond; ; delay *= 2 {
		found, err := d.removeStrays(ctx)
		if found == 0 || err != nil || delay > 2*time.Second || !loop.Sleep(ctx, delay) {
			return err
		}
	}
}

func (d *Driver) isStray(labels map[string]string) bool {
	key := driver.Key{Alloc: labels[allocLabel], Task: labels[taskLabel]}
	if !d.config.IsLive(key.Alloc) {
		return true
	}
	if key.Task == "" { // a pause container lasts as long as its alloc
		return false
	}
	a := d.latest(key)
	return a == nil || a.hasEnded() || fmt.Sprint(a.process().Attempt) != labels[attemptLabel]
}

// ensureRemoved is removeContainer for a container whose removal may already be under way.
func ensureRemoved(ctx context.Context, engine *client.Client, id string) error {
	if err := removeContainer(ctx, engine, id); !errdefs.IsConflict(err) {
		return err
	}
	return nil
}

// sweep removes the containers of a node whose agent is gone for good. An engine that cannot be reached is no error.
func sweep(dataDir, endpoint string) error {
	if !wasOpened(dataDir) {
		return nil
	}
	options := []client.Opt{client.FromEnv}
	if endpoint != "" {
		options = append(options, client.WithHost(endpoint))
	}
	engine, err := client.New(options...)
	if err != nil {
		return err
	}
	defer engine.Close()

	if err := removeAll(engine, dataDir); !isUnreachable(err) {
		return err
	}
	return nil
}

// removeAll removes every container of the node with that data directory.
func removeAll(engine *client.Client, dataDir string) error {
	ctx, cancel := context.WithTimeout(context.Background(), engineTimeout)
	defer cancel()

	ours := client.Filters{}.Add("label", dataDirLabel+"="+dataDir)
	list, err := engine.ContainerList(ctx, client.ContainerListOptions{All: true, Filters: ours})
	if err != nil {
		return err
	}
	var errs []error
	for _, c := range list.Items {
		errs = append(errs, ensureRemoved(ctx, engine, c.ID))
	}
	return errors.Join(errs...)
}
