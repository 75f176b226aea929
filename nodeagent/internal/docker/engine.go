package docker

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/client"

	"muster/internal/base/loop"
	"muster/internal/base/textfmt"
)

const (
	// lookInterval is how often the engine is asked whether it is there.
	lookInterval = 2 * time.Second
	pingPatience = 10 * time.Second
	// enginePatience is how long a start waits for an engine that is silent.
	enginePatience = 30 * time.Second
	// callPatience bounds a call that is safe to repeat.
	callPatience  = time.Minute
	strayInterval = time.Minute
)

// The labels of every container. The first two say whose it is, as nodes may share an engine.
const (
	dataDirLabel = "muster.data_dir"
	nodeLabel    = "muster.node"
	allocLabel   = "muster.alloc"
	taskLabel    = "muster.task"
	attemptLabel = "muster.attempt"
)

func (d *Driver) ping(ctx context.Context, patience time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	// The plain one first: that which agrees on a version holds a lock while it waits.
	if _, err := d.engine.Ping(ctx, client.PingOptions{}); err != nil {
		return err
	}
	_, err := d.engine.Ping(ctx, client.PingOptions{NegotiateAPIVersion: true})
	return err
}

// Offered reports whether the node has the driver. An engine that has tasks
// counts even while it is silent, so that its restart moves nothing away.
func (d *Driver) Offered() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.answers || len(d.tasks) > 0
}

// Watch looks after the engine until Close. It calls changed when Offered has.
func (d *Driver) Watch(changed func()) {
	offered := d.Offered()
	d.workers.Go(func() {
		var swept time.Time
		for complained := false; ; {
			err := d.ping(d.life, pingPatience)
			if d.life.Err() != nil {
				return
			}
			d.mu.Lock()
			d.answers = err == nil
			d.mu.Unlock()
			switch {
			case err != nil && !complained && (offered || errors.Is(err, os.ErrPermission)):
				d.Log.Warn("the Docker engine does not answer", "error", err)
				complained, swept = true, time.Time{}
			case err == nil && complained:
				d.Log.Info("the Docker engine answers")
				complained = false
			}
			if now := d.Offered(); now != offered {
				offered = now
				changed()
			}
			if err == nil && time.Since(swept) > strayInterval {
				d.upkeep()
				swept = time.Now()
			}
			if !loop.Sleep(d.life, loop.Beat(lookInterval)) {
				return
			}
		}
	})
}

func (d *Driver) upkeep() {
	ctx, cancel := context.WithTimeout(d.life, callPatience)
	defer cancel()
	if d.Nameservers != nil { // for the containers of an earlier agent
		d.Nameservers(d.gateway(ctx))
	}
	if err := d.removeStrays(ctx); err != nil && ctx.Err() == nil {
		d.Log.Warn("cannot remove stray containers", "error", err)
	}
}

func (d *Driver) awaitEngine(ctx context.Context, waiting func(string)) error {
	waiting("waiting for the Docker engine")
	for deadline := time.Now().Add(enginePatience); ; {
		err := d.ping(ctx, time.Until(deadline))
		if err == nil {
			return nil
		}
		if time.Until(deadline) < time.Second || !loop.Sleep(ctx, 200*time.Millisecond) {
			return fmt.Errorf("the Docker engine at %s did not answer within %s", d.engine.DaemonHost(), textfmt.Duration(enginePatience))
		}
	}
}

// persist repeats a call until it works, what it is about is gone, or ctx ends.
func persist(ctx context.Context, call func(context.Context) error) error {
	for wait := 10 * time.Millisecond; ; wait = min(2*wait, time.Second) {
		try, cancel := context.WithTimeout(ctx, callPatience)
		err := call(try)
		cancel()
		if err == nil || errdefs.IsNotFound(err) && !unanswered(err) {
			return err
		}
		if !loop.Sleep(ctx, wait) {
			return ctx.Err()
		}
	}
}

// unanswered reports whether an error is of the way to the engine, and not the engine's own word.
func unanswered(err error) bool {
	_, request := errors.AsType[*url.Error](err)
	_, network := errors.AsType[net.Error](err)
	return request || network || client.IsErrConnectionFailed(err) || errors.Is(err, context.Canceled)
}

// said returns an error's text without the engine's preamble.
func said(err error) string {
	text := strings.TrimPrefix(err.Error(), "Error response from daemon: ")
	if _, cause, ok := strings.Cut(text, "unable to start container process: "); ok {
		return strings.TrimSuffix(cause, ": unknown")
	}
	return text
}

func remove(ctx context.Context, engine *client.Client, id string) error {
	ctx, cancel := context.WithTimeout(ctx, callPatience)
	defer cancel()
	// Only the volumes that have no name go with it.
	if _, err := engine.ContainerRemove(ctx, id, client.ContainerRemoveOptions{Force: true, RemoveVolumes: true}); !errdefs.IsNotFound(err) {
		return err
	}
	return nil
}
