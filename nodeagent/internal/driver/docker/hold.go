package docker

import (
	"context"
	"maps"
	"slices"
	"time"

	"muster/nodeagent/internal/driver"
)

// imageHold keeps an image from being removed between a pull and the start of its container,
// and between two attempts. It counts for as long as its holder is live.
type imageHold struct {
	holder string // the id of an alloc, or of a pull ahead of one
	use    imageUse
	// pulledAhead is set on the hold that a pull ahead of an alloc takes once it has succeeded.
	pulledAhead bool
}

// imageUse is an image, as one task of a job names it.
type imageUse struct{ image, namespace, job, group, task string }

func useOf(t *driver.Task) imageUse {
	return imageUse{image: t.Spec.GetDocker().GetImage(), namespace: t.Namespace, job: t.Job, group: t.Group, task: t.Ref.GetTask()}
}

// hold takes a hold. If an image is being removed it waits for that, so that the caller then sees what is left.
func (p *pulledImages) hold(ctx context.Context, h imageHold) error {
	if err := p.removing.Acquire(ctx, 1); err != nil {
		return err
	}
	defer p.removing.Release(1)

	p.mu.Lock()
	defer p.mu.Unlock()
	p.holds[h] = struct{}{}

	// A short task may come and go between two looks at what is in use.
	ref := referenceOf(h.use.image)
	for id, record := range p.records {
		if slices.Contains(record.References, ref) {
			p.markUsed(id, time.Now())
		}
	}
	return nil
}

func (p *pulledImages) allHolds() []imageHold {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Collect(maps.Keys(p.holds))
}

// heldImages returns the names of the images that are held.
func (d *Driver) heldImages() []string {
	var names []string
	for _, h := range d.images.allHolds() {
		if d.config.IsLive(h.holder) {
			names = append(names, h.use.image)
		}
	}
	return names
}

func (d *Driver) dropEndedHolds() {
	ended := slices.DeleteFunc(d.images.allHolds(), func(h imageHold) bool { return d.config.IsLive(h.holder) })

	d.images.mu.Lock()
	defer d.images.mu.Unlock()
	for _, h := range ended {
		delete(d.images.holds, h)
	}
}

// wasPulledAhead reports whether a task's image has been pulled for it by a rollout that is still under way.
func (d *Driver) wasPulledAhead(t *driver.Task) bool {
	use := useOf(t)
	return slices.ContainsFunc(d.images.allHolds(), func(h imageHold) bool {
		return h.pulledAhead && h.use == use && d.config.IsLive(h.holder)
	})
}
