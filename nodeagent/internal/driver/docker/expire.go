package docker

import (
	"context"
	"errors"
	"time"

	"github.com/moby/moby/client"

	"muster/internal/base/diskroom"
	"muster/internal/base/loop"
)

// This file decides when an unused image goes, if nobody asks for that.

const (
	// keepUnusedFor lets a revert, or a job that runs on weekdays, find its image after a weekend.
	keepUnusedFor = 4 * 24 * time.Hour
	// keepUnusedOnLowDisk takes its place while the engine's disk is low.
	keepUnusedOnLowDisk = time.Hour
	// The engine's disk is low when less than a tenth of it is free, and also less than this.
	lowDiskBytes = 10 << 30
	// usePrecision is how often the node looks at which images are in use, unless the disk is low.
	usePrecision = 10 * time.Minute
)

// expiry removes the node's images as they become due.
type expiry struct {
	*Driver
	lastPass time.Time
	// engineDir is where the engine keeps its images, as of the last pass.
	engineDir string
}

// expireImages runs until Close.
func (d *Driver) expireImages() {
	e := &expiry{Driver: d}
	var lastError string
	for {
		// The monitor tells of an engine that is away.
		err := errors.Join(e.step(), d.images.save())
		if err != nil && !isUnreachable(err) && err.Error() != lastError {
			d.config.Log.Warn("cannot remove unused images", "error", err)
			lastError = err.Error()
		}
		if !loop.Sleep(d.ctx, loop.UntilNextTick(maintenanceInterval)) {
			return
		}
	}
}

// step makes a pass over the images if one is due. It does not call the engine if the node has pulled nothing.
func (e *expiry) step() error {
	e.dropEndedHolds()
	if e.images.isEmpty() {
		return nil
	}
	ctx, cancel := context.WithTimeout(e.ctx, collectTimeout)
	defer cancel()
	if time.Since(e.lastPass) < usePrecision && !e.diskIsLow() {
		return e.disownWantedByOthers(ctx) // The engine soon forgets its events.
	}

	engine, err := e.engine().Info(ctx, client.InfoOptions{})
	if err != nil {
		return err
	}
	e.engineDir = engine.Info.DockerRootDir
	e.lastPass = time.Now()
	_, err = e.collectImages(ctx, e.isDue)
	return err
}

func (e *expiry) isDue(unusedFor time.Duration) bool {
	if unusedFor > keepUnusedFor {
		return true
	}
	return unusedFor > keepUnusedOnLowDisk && e.diskIsLow()
}

// diskIsLow is false if this process cannot see the engine's disk.
func (e *expiry) diskIsLow() bool {
	space, err := diskroom.SpaceAt(e.engineDir)
	return err == nil && space.FreeBytes < min(lowDiskBytes, space.Bytes/10)
}
