package docker

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"muster/internal/base/loop"
	"muster/internal/base/textfmt"
)

// This file follows whether the engine is there.

const (
	pingInterval = 2 * time.Second
	pingTimeout  = 10 * time.Second
	// engineTimeout is how long a start, or the sweep after a node, waits for an engine that is silent.
	engineTimeout = 30 * time.Second
	// maintenanceInterval is how often stray containers are looked for.
	maintenanceInterval = time.Minute
)

// Available reports whether the engine answers. One that has tasks counts even while it
// is silent, so that its restart moves nothing away from the node.
func (d *Driver) Available() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.engineUp || len(d.attempts) > 0
}

// Watch pings the engine until Close, and does the driver's maintenance while it answers.
func (d *Driver) Watch(changed func()) {
	available := d.Available()
	d.workers.Go(func() { d.monitor(available, changed) })
	d.workers.Go(d.expireImages)
}

func (d *Driver) monitor(available bool, changed func()) {
	var lastMaintenance time.Time
	warned := false
	for {
		err := d.ping(d.ctx, pingTimeout)
		if d.ctx.Err() != nil {
			return
		}
		d.mu.Lock()
		if err == nil && !d.engineUp {
			d.layerDir.Store(nil) // It may have been moved meanwhile.
		}
		d.engineUp = err == nil
		d.mu.Unlock()

		// A host that simply has no engine is not worth a warning.
		unexpected := available || errors.Is(err, os.ErrPermission)
		switch {
		case err != nil && unexpected && !warned:
			d.config.Log.Warn("the Docker engine does not answer", "error", err)
			warned = true
			lastMaintenance = time.Time{}
		case err == nil && warned:
			d.config.Log.Info("the Docker engine answers")
			warned = false
		}

		if now := d.Available(); now != available {
			available = now
			changed()
		}
		if err == nil && time.Since(lastMaintenance) > maintenanceInterval {
			d.maintain()
			lastMaintenance = time.Now()
		}
		if !loop.Sleep(d.ctx, loop.UntilNextTick(pingInterval)) {
			return
		}
	}
}

// maintain has the node serve DNS to the containers of an earlier agent, and removes strays.
func (d *Driver) maintain() {
	ctx, cancel := context.WithTimeout(d.ctx, callTimeout)
	defer cancel()
	if d.config.Nameservers != nil {
		d.config.Nameservers(d.gateway(ctx))
	}
	if _, err := d.removeStrays(ctx); err != nil && ctx.Err() == nil {
		d.config.Log.Warn("cannot remove stray containers", "error", err)
	}
}

// awaitEngine returns once the engine answers, or fails after engineTimeout.
func (d *Driver) awaitEngine(ctx context.Context, waiting func(string)) error {
	waiting("waiting for the Docker engine")
	deadline := time.Now().Add(engineTimeout)
	for {
		if err := d.ping(ctx, time.Until(deadline)); err == nil {
			return nil
		}
		if time.Until(deadline) < time.Second || !loop.Sleep(ctx, 200*time.Millisecond) {
			return fmt.Errorf("the Docker engine at %s did not answer within %s", d.engine().DaemonHost(), textfmt.Duration(engineTimeout))
		}
	}
}
