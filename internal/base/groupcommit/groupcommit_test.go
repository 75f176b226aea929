package groupcommit

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/google/go-cmp/cmp"

	"muster/internal/testing/expect"
)

func TestThoseWhoWaitShareTheNextFlushAndItsError(t *testing.T) {
	errFull := errors.New("full")
	flushes := make(chan []int)
	results := make(chan error)
	b := Batcher[int]{Flush: func(items []int) error {
		flushes <- slices.Sorted(slices.Values(items))
		return <-results
	}}
	var callers sync.WaitGroup
	defer callers.Wait()
	call := func(want error, items ...int) {
		callers.Go(func() {
			if err := b.Do(items...); !errors.Is(err, want) {
				t.Errorf("Do(%v) = %v, want %v", items, err, want)
			}
		})
	}

	call(nil, 1)
	first := <-flushes
	call(errFull, 2, 3)
	call(errFull, 4)
	expect.Eventually(t, "both callers to queue", func() bool {
		b.mu.Lock()
		defer b.mu.Unlock()
		return len(b.newest.items) == 3
	})
	results <- nil
	second := <-flushes
	results <- errFull
	if diff := cmp.Diff([][]int{{1}, {2, 3, 4}}, [][]int{first, second}); diff != "" {
		t.Error(diff)
	}
}

func TestABacklogIsFlushedInOrderAndEachCallerLeavesWithItsBatch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		flushes := make(chan []int)
		b := Batcher[int]{FullAt: 2, Flush: func(items []int) error {
			flushes <- items
			return nil
		}}
		var returned atomic.Int64
		for i := range 6 {
			go func() {
				_ = b.Do(i)
				returned.Add(1)
			}()
			synctest.Wait()
		}
		for _, want := range [][]int{{0}, {1, 2}, {3, 4}, {5}} {
			got := <-flushes
			synctest.Wait()
			if !slices.Equal(got, want) || int(returned.Load()) != slices.Max(want)+1 {
				t.Errorf("flushed %v and %d callers have left, want %v and all up to those", got, returned.Load(), want)
			}
		}
	})
}

func TestEachItemIsFlushedOnceBeforeDoReturns(t *testing.T) {
	total := 0 // It has no lock, so the race detector sees flushes that overlap.
	b := Batcher[*int]{Flush: func(items []*int) error {
		for _, flushed := range items {
			*flushed++
			total++
		}
		return nil
	}}
	var callers sync.WaitGroup
	for range 1000 {
		callers.Go(func() {
			var flushed int
			err := b.Do(&flushed)
			if err != nil || flushed != 1 {
				t.Errorf("an item was flushed %d times, with error %v", flushed, err)
			}
		})
	}
	callers.Wait()
	if total != 1000 {
		t.Errorf("%d of 1000 items were flushed", total)
	}
}
